"""Tokens to text as they stream: whole characters only, and never a stop string or part of one."""

from collections.abc import Sequence
from functools import partial

from disagg.tokenizer.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"
_CONTEXT_TOKENS = 4


class Detokenizer:
    """A token's text can depend on its neighbours (a leading space, half a character), so new
    tokens are decoded behind the last ones, whose own text is then cut off. Special tokens
    are left out, but for those in `markers`."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], markers: frozenset[int] = frozenset()
    ) -> None:
        self._decode = partial(tokenizer.decode, special=True)
        self._hidden = tokenizer.special - markers if markers else tokenizer.special
        self._context = [token for token in prompt[-_CONTEXT_TOKENS:] if token not in self._hidden]
        if self._decode(self._context).endswith(_UNFINISHED):
            self._context = []
        self._pending: list[int] = []
        self._shown = len(self._decode(self._context))

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        new = text.rstrip(_UNFINISHED)[self._shown :]
        self._shown += len(new)
        if new and not text.endswith(_UNFINISHED):
            self._context, self._pending = self._pending, []
            self._shown = len(self._decode(self._context))
        return new

    def flush(self) -> str:
        """At the end, bytes that never became a character."""
        return self._decode(self._context + self._pending)[self._shown :]


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = list(stops)
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """What may be shown now. An ending that could grow into a stop string is held back."""
        text = self._held + text
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]]
        safe = 0 if self._stops else len(text)
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held
