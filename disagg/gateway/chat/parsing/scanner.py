"""Streaming scanner over a reply, for parsers that are written as generators.

A generator yields when it needs more text, so what it parses cannot depend on chunk boundaries.

Where a marker is made of control tokens, only those tokens count, and not text that spells them.
The scanner stores each such token as a lone surrogate, which decoded text cannot contain, and
rewrites markers and patterns to match. Text that it hands out has the tokens spelled again.
"""

import io
import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

import regex  # unlike re, it can tell that a text is the start of a match

T = TypeVar("T")
Reading = Generator[None, None, T]

END = "\udfff"  # follows the last text of a reply that the model ended
# Each reads the rest of the reply again. A limit keeps the time linear.
MAX_REWINDS = 32


class CutShortError(Exception):
    """More text is needed, and max_tokens has ended the reply."""


class Scanner:
    def __init__(self, tokens: tuple[str, ...]) -> None:
        """`tokens` are the control tokens that the markers are made of."""
        self._tokens, self._stand_ins = tokens, _stand_ins(tokens)
        self._spellings = {ord(char): token for token, char in self._stand_ins.items()}
        self._reply, self._window, self._offset = io.StringIO(), "", 0
        self.position = self.length = self._marker_end = 0
        self._ended = self._cut = False
        self.rewinds_left = MAX_REWINDS

    def feed(self, text: str, is_token: bool = False) -> None:
        text = self._stand_ins[text] if is_token else text
        self._reply.seek(self.length)
        self.length += self._reply.write(text)
        self._window = self._window[self.position - self._offset :] + text
        self._offset = self.position

    def close(self, cut: bool) -> None:
        self.feed("" if cut else END)
        self._ended, self._cut = True, cut

    def text(self, start: int, end: int) -> str:
        self._reply.seek(start)
        return self._reply.read(end - start).translate(self._spellings)

    def seek(self, position: int) -> None:
        if position < self._offset:
            self._reply.seek(position)
            self._window, self._offset = self._reply.read(), position
        self.position = position

    def until(self, markers: tuple[str, ...], take: Callable[[str], object]) -> Reading[str]:
        """Gives `take` the text before the next marker or END. Returns which, and stops at it."""
        pattern = _any_marker(self._tokens, markers)
        while True:
            start = self.position - self._offset
            found = pattern.search(self._window, start, partial=True)
            end = found.start() if found else len(self._window)
            self.position += end - start
            if end > start:
                take(self._window[start:end].translate(self._spellings))
            if found and not found.partial:
                self._marker_end = self._offset + found.end()
                return str(found[0].translate(self._spellings))
            yield from self._more()

    def skip_marker(self) -> None:
        """Moves to the end of the marker that `until` last returned."""
        self.seek(self._marker_end)

    def match(self, pattern: str, peek: bool = False) -> Reading[list[str] | None]:
        """Returns a match at the position and its groups. Moves past it unless `peek`."""
        compiled = _compile(self._tokens, pattern)
        while found := compiled.match(self._window, self.position - self._offset, partial=True):
            if not found.partial:
                self.position = self.position if peek else self._offset + found.end()
                return [text.translate(self._spellings) for text in (found[0], *found.groups(""))]
            if self._ended and not self._cut:
                break
            yield from self._more()
        return None

    def _more(self) -> Reading[None]:
        if self._ended:
            raise CutShortError
        yield


def _stand_ins(tokens: tuple[str, ...]) -> dict[str, str]:
    return {token: chr(0xD800 + n) for n, token in enumerate(sorted(tokens, key=len, reverse=True))}


@cache
def _compile(tokens: tuple[str, ...], pattern: str) -> regex.Pattern:
    for token, char in _stand_ins(tokens).items():
        pattern = pattern.replace(re.escape(token), char)
    return regex.compile(pattern, regex.DOTALL)


@cache
def _any_marker(tokens: tuple[str, ...], markers: tuple[str, ...]) -> regex.Pattern:
    return _compile(tokens, "|".join(re.escape(marker) for marker in (*markers, END) if marker))
