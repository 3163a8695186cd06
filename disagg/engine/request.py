"""The engine's requests, and the events that it reports for them. No tensors."""

from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

import numpy as np

from disagg.engine.sampling.grammar import GrammarState


class LogitBias(NamedTuple):
    ids: np.ndarray  # int64, none twice
    values: np.ndarray  # float32


class SamplingParams(NamedTuple):
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: LogitBias | None = None
    min_tokens: int = 0
    barred_stops: np.ndarray | None = None  # the stop tokens, if there are `min_tokens`

    @property
    def penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def adjusted(self) -> bool:
        """Whether a draw may be from other scores than the logits."""
        return bool(self.logit_bias or self.min_tokens) or self.penalised


class PromptLogprobArrays(NamedTuple):
    """Prompt log-probabilities, filled in during prefill. Row n is for the token after the nth."""

    logprobs: np.ndarray  # [rows]
    top_ids: np.ndarray  # [rows, alternatives]
    top_logprobs: np.ndarray

    @classmethod
    def blank(cls, rows: int, alternatives: int) -> "PromptLogprobArrays":
        shape = rows, alternatives
        return cls(np.full(rows, np.nan, "f4"), np.zeros(shape, "i4"), np.zeros(shape, "f4"))

    def rows(self, start: int, end: int) -> "PromptLogprobArrays":
        return PromptLogprobArrays(*(column[start:end] for column in self))


class Route(Enum):
    """Where a request's prefill and decode run."""

    LOCAL = auto()  # prefilled and decoded here
    EXPORT = auto()  # prefilled here; its cache is held until the request is removed
    IMPORT = auto()  # its cache is reserved, and filled from outside before it runs


@dataclass(eq=False)
class Request:
    tokens: MutableSequence[int]  # the prompt, then the output so far
    prompt_length: int
    max_tokens: int  # of output, counting what `tokens` already holds
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None
    route: Route = Route.LOCAL
    priority: int = 0  # lower values are admitted first, and preempted last
    salt: str = ""  # only requests with the same share a prefix
    # An import that finds at least this many of its tokens cached is computed here instead.
    local_from: int | None = None
    borrowed_pages: int = 0  # of its prefix, which were just pulled from a peer
    grammar_state: GrammarState | None = None
    prompt_logprobs: PromptLogprobArrays | None = None  # complete after the first token

    # The scheduler's.
    computed: int = 0  # tokens whose cache exists
    cached: int = 0  # of those, the ones that it found cached
    preempted_at: int | None = None  # `computed` at its last preemption
    pending: int = 0  # tokens that have been drawn, but are not yet in `tokens`
    pages: list[int] = field(default_factory=list)
    slot: int = -1
    page_hashes: list[bytes] = field(default_factory=list)  # of its whole pages, as far as is known
    restore: int | None = None  # the snapshot that its next step starts from
    runnable: bool = False
    sampler_primed: bool = False
    has_decoded: bool = False  # in this slot

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def scoring(self) -> bool:
        """Whether prompt log-probabilities are still due, which rules out prefix caching."""
        return self.prompt_logprobs is not None and not self.output_length

    @property
    def takes_drafts(self) -> bool:
        """With penalties or a grammar, a draw needs the token before it."""
        return not (self.sampling.penalised or self.grammar_state)

    def finish_after(self, token: int, output_length: int) -> Literal["stop", "length"] | None:
        """Why the request ends, if `token` is the last of `output_length` tokens."""
        if token in self.stop_tokens:
            return "stop"
        return "length" if output_length >= self.max_tokens else None


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    top_ids: tuple[int, ...] = ()
    top_logprobs: tuple[float, ...] = ()
    more: "tuple[Token, ...]" = ()  # from a runner: one for each draft that was accepted


class Admitted(NamedTuple):
    """The request has been given these pages and this slot."""

    pages: tuple[int, ...]
    slot: int
    cached_tokens: int = 0  # found in the prefix cache: whole pages, which are only to be read
    importing: bool = False


class Computed(NamedTuple):
    """An exported request's first `tokens` tokens are in the KV cache, and may be read."""

    tokens: int


class LayersLaunched(NamedTuple):
    """An exported request's last chunk has been launched. Once `wait` returns, the KV cache of the
    first `layers` layers may be read."""

    layers: int
    wait: Callable[[], None]


class Sampled(NamedTuple):
    token: Token
    finish: Literal["stop", "length"] | None


class Failed(NamedTuple):
    reason: str


Event = Admitted | Computed | LayersLaunched | Sampled | Failed
