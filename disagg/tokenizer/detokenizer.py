"""Incremental detokenization and stop-string matching."""

import codecs
from collections.abc import Sequence

from disagg.tokenizer.tokenizer import Tokenizer


class Detokenizer:
    """Incremental detokenizer. Emits whole characters, in constant time for each token."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._before = [token for token in prompt[-4:] if token not in tokenizer.special][-1:]
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int, show_special: bool = False) -> str:
        if not show_special and token in self._tokenizer.special:
            return ""
        data = self._tokenizer.bytes_after(self._before, token)
        if data or not self._before:
            self._before = [token]
        return self._utf8.decode(data)

    def flush(self) -> str:
        """Returns the text of trailing bytes that never formed a character."""
        return self._utf8.decode(b"", final=True)


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._longest = list(stops), max(map(len, stops), default=0)
        self._held = ""
        self.matched = ""  # the stop string that was found
        self.armed = True  # if not, a stop string that ends in the pushed text is plain text

    def push(self, text: str) -> str:
        """Returns the text before any stop string. A suffix that could start one is held back."""
        if not self._stops:
            return text
        held, text = len(self._held), self._held + text
        found = ((text.find(stop, max(0, held - len(stop) + 1)), stop) for stop in self._stops)
        if self.armed and (matches := [(at + len(stop), at) for at, stop in found if at >= 0]):
            end, start = min(matches)
            self.matched, self._held = text[start:end], ""
            return text[:start]
        safe = max(0, len(text) - self._longest)
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
