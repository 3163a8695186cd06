"""Incremental detokenization and stop-string matching."""

from collections.abc import Sequence
from functools import partial

from disagg.tokenizer.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"
_CONTEXT_TOKENS = 4


class Detokenizer:
    """Incremental detokenizer. Emits whole characters, and hides special tokens not in `markers`.

    A token's text can depend on its neighbours (a leading space, half a character), so new tokens
    are decoded after the previous ones, whose text is then removed."""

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
        """Returns the text of trailing bytes that never formed a character."""
        return self._decode(self._context + self._pending)[self._shown :]


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = list(stops)
        self._held = ""
        self.matched = ""  # the stop string that was found
        self.armed = True  # if not, a stop string that ends in the pushed text is plain text

    def push(self, text: str) -> str:
        """Returns the text before any stop string. A suffix that could start one is held back."""
        held, text = len(self._held), self._held + text
        found = ((text.find(stop, max(0, held - len(stop) + 1)), stop) for stop in self._stops)
        if self.armed and (matches := [(at + len(stop), at) for at, stop in found if at >= 0]):
            end, start = min(matches)
            self.matched, self._held = text[start:end], ""
            return text[:start]
        safe = 0 if self._stops else len(text)
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held
