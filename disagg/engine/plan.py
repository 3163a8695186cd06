"""A step as plain numbers. It is all that a runner is told, so any rank can follow it."""

from collections.abc import Sequence
from typing import NamedTuple

from disagg.engine.request import PromptScores, SamplingParams

# In a decoding request's tokens: what the last step drew for it, which the host has not yet read.
AWAITED = -1


class Draw(NamedTuple):
    """One token to sample."""

    sampling: SamplingParams
    number: int  # output tokens before this one
    logprobs: int | None = None
    # Prompt and output so far: sent once, and only if penalties need it.
    history: Sequence[int] | None = None
    # Bit i % 8 of byte i // 8 allows token i.
    mask: bytes | None = None


class Scoring(NamedTuple):
    """Log-probabilities to take at a chunk's first tokens."""

    following: Sequence[int]  # the prompt's token after each of those
    into: PromptScores


class Work(NamedTuple):
    """One request's share of a step."""

    tokens: Sequence[int]
    cached: int
    pages: Sequence[int]
    slot: int
    decoding: bool
    draw: Draw | None  # None for a chunk that does not reach the end of its prompt
    restore: int | None = None  # a checkpoint to copy into the slot first
    save: int | None = None  # a checkpoint to copy the slot into afterwards
    save_offset: int = 0  # unless 0, that is the state after this many of the tokens instead
    scoring: Scoring | None = None


# Decoding requests come first.
StepPlan = Sequence[Work]
