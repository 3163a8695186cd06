"""The scheduler's output: one step as plain numbers, which is all that a rank needs to run it."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from disagg.engine.request import PromptLogprobArrays, SamplingParams

# In a decoding request's tokens: what the last step drew for it, which the host has not yet read.
PENDING = -1
# The numbers of draft tokens that `auto` chooses from, and the most tokens in a step that has any.
AUTO_DRAFTS, AUTO_MOST_TOKENS = (0, 1, 2, 3, 5), 256


def most_drafts(setting: int | str) -> int:
    """Of --speculative-tokens."""
    return setting if isinstance(setting, int) else max(AUTO_DRAFTS)


def draft_room(drafts: int) -> int:
    """The KV cache rows that speculative decoding may write past a request's tokens: the draft
    tokens that a step verifies, and all but the last of those that it then proposes."""
    return max(2 * drafts - 1, 0)


class Draw(NamedTuple):
    """One token to sample."""

    sampling: SamplingParams
    number: int  # output tokens before this one
    logprobs: int | None = None
    # Prompt and output so far: sent once, and only if penalties need it.
    history: Sequence[int] | None = None
    # Bit i % 8 of byte i // 8 allows token i.
    mask: bytes | None = None


# The mask of a draw with a grammar, in a plan. The real one follows from the last step's token.
MASK_TO_COME = b""
# In place of a draw whose token nobody reads.
UNREAD = Draw(SamplingParams(), number=0)
# In place of a draw whose grammar bitmask is late. Its token is dropped, and its logits are kept.
DEFERRED = Draw(SamplingParams(), number=0)


class Scoring(NamedTuple):
    """The prompt log-probabilities to compute for a chunk."""

    following: Sequence[int]  # the prompt's token after each of those
    into: PromptLogprobArrays


class Work(NamedTuple):
    """One request's scheduled tokens in a step: a decode, or a chunk of its prefill."""

    tokens: Sequence[int]
    cached: int
    pages: Sequence[int]  # from step to step, either another list or the same one grown
    slot: int
    decoding: bool
    draw: Draw | None  # None for a chunk that does not reach the end of its prompt
    restore: int | None = None  # a snapshot to copy into the slot first
    save: int | None = None  # a snapshot to copy the slot into afterwards, or before drafts
    save_offset: int = 0  # unless 0, that is the state after this many of the tokens instead
    scoring: Scoring | None = None
    following: int = 0  # without a draw, the token after these, which an MTP layer reads
    drafts: int = 0  # the most that may be accepted
    first_decoding: bool = False  # since the request got its slot
    draft_tokens: Sequence[int] = ()  # n-gram drafts; an MTP layer leaves its own on the device


class Padding(NamedTuple):
    """What makes one data-parallel group's step fit those of the others, and each decode fit the
    rest."""

    decodes: int  # rows that touch no page or slot
    spare_rows: int  # the prompt tokens that the busiest group has beyond this one's
    drafts: int = 0  # the draft tokens that every decode has, whether it can use them or not


NO_PADDING = Padding(0, 0)
# Decoding requests come first.
StepPlan = Sequence[Work]


class Decodes(NamedTuple):
    """A plan's decoding works by column, for loops that run in C and not in Python."""

    tokens: Sequence[int] = ()
    cached: Sequence[int] = ()
    pages: Sequence[Sequence[int]] = ()
    slots: Sequence[int] = ()
    draws: Sequence[Draw | None] = ()
    saves: Sequence[int | None] = ()
    drafts: Sequence[int] = ()

    @classmethod
    def of(cls, plan: StepPlan) -> "Decodes":
        if not (count := bisect_left(plan, True, key=lambda work: not work.decoding)):
            return cls()
        columns = zip(*plan[:count], strict=True)
        tokens, cached, pages, slots, _, draws, _, saves, _, _, _, drafts, _, _ = columns
        return cls(list(chain.from_iterable(tokens)), cached, pages, slots, draws, saves, drafts)
