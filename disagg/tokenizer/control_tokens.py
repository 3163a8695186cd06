"""Escapes control tokens in a client's text, so that only the chat template can make them.

A text is escaped before the template sees it, by a mark inside each token that it spells. The mark
is digits, which survive whatever a template does to a string. The tokenizer then takes the control
tokens that are still whole for the template's, and removes the marks.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby, islice

_MARK = f"{secrets.randbelow(10**16):016}"


class ControlTokens:
    def __init__(self, ids: dict[str, int]) -> None:
        """`ids` has the id of each control token, by its text."""
        self.ids = ids
        # A token of one character has no inside, so its mark follows it.
        self.pattern = re.compile(f"({any_of(ids)})(?!{_MARK})")
        self._in_bytes = re.compile(any_of(ids).encode())
        self._starts = {text[:n] for text in ids for n in range(1, len(text))}
        firsts = re.escape("".join({text[0] for text in ids if not text[0].isalnum()}))
        self._first = re.compile(f"[{firsts}]" if firsts else "(?!)")
        self._longest = max(map(len, ids), default=0)

    def spelled_in(self, data: bytes, most: int) -> int:
        """How many control tokens UTF-8 text spells. It stops counting at `most`."""
        return sum(1 for _ in islice(self._in_bytes.finditer(data), most))

    def escape(self, text: str) -> str:
        parts, done = list[str](), 0
        while found := self.pattern.search(text, done):  # tokens may overlap
            parts.append(text[done : (done := found.start() + 1)])
        # The template may put another of the client's texts right after this one.
        end = len(text.rstrip())
        for first in self._first.finditer(text, max(done, end - self._longest), end):
            if text[first.start() : end] in self._starts:
                parts.append(text[done : (done := first.end())])
        return _MARK.join([*parts, text[done:]])


def unescape(text: str) -> str:
    return text.replace(_MARK, "")


def is_escaped(text: str) -> bool:
    return _MARK in text


def any_of(texts: Iterable[str]) -> str:
    """A regular expression for the longest of `texts`. It is a trie: with a flat list of a thousand
    tokens, every "<" in a prompt would try them all."""
    ordered = sorted(texts)
    if len(ordered) < 2:
        return re.escape(ordered[0]) if ordered else "(?!)"
    groups = groupby(ordered, lambda text: text[:1])
    branches = [re.escape(first) + any_of(text[1:] for text in run) for first, run in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(reversed(branches))})"
