"""Structured output: one request's position in its grammar, and the bitmask of its next token."""

from collections.abc import Sequence
from concurrent.futures import Future

from llguidance import LLMatcher


class GrammarState:
    """An llguidance matcher and its current bitmask. It follows from the output alone, so any
    worker can resume a request. One thread at a time may advance it."""

    def __init__(self, matcher: LLMatcher, output: Sequence[int] = ()) -> None:
        self._matcher = matcher
        self.length = 0  # of the output that `mask` follows
        self.failure = ""  # if not empty, why there is no mask
        self.advancing: Future[None] | None = None  # a call of `advance` on another thread
        self.advance(output)

    def advance(self, tokens: Sequence[int]) -> None:
        if self.failure:
            return
        self._matcher.consume_tokens(list(tokens))
        self.mask: bytes = self._matcher.compute_bitmask()
        self.length += len(tokens)
        # In error it allows only the end, which would pass for a whole reply.
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            self.failure = f"the output cannot be held to its schema: {reason}"
