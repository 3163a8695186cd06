"""Reads a custom tool's raw input out of its call's JSON arguments, as they stream."""

import json
import re

from disagg.gateway.chat import json_text

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_OPENING = 64
_PLAIN = re.compile(r'[^"\\]+')
# A surrogate pair is one escape, and half of one is none.
_ESCAPE = re.compile(
    r'\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
)
_START_OF_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F\\u]{0,9})?")


class CustomInput:
    def __init__(self) -> None:
        self._unread, self._opened, self._ended = "", False, False
        self._pieces: list[str] = []

    def push(self, arguments: str) -> str:
        """Returns the part of the input that these arguments complete."""
        if self._ended:
            return ""
        self._unread += arguments
        if not self._opened:
            if not (opening := _OPENING.match(self._unread)):
                self._ended = len(self._unread) > _LONGEST_OPENING
                return ""
            self._unread, self._opened = self._unread[opening.end() :], True
        text, at, pieces = self._unread, 0, list[str]()
        while at < len(text) and text[at] != '"':
            if found := _PLAIN.match(text, at) or _ESCAPE.match(text, at):
                pieces.append(json.loads(f'"{found[0]}"', strict=False))
                at = found.end()
            elif _START_OF_ESCAPE.fullmatch(text, at):
                break
            else:  # a backslash that the model failed to escape
                pieces.append("\\")
                at += 1
        self._unread, self._ended = text[at:], text.startswith('"', at)
        self._pieces.append("".join(pieces))
        return self._pieces[-1]

    def finish(self, arguments: str) -> tuple[str, str]:
        """Given all the arguments, returns the whole input and the part of it not yet returned."""
        if self._opened:
            return "".join(self._pieces), ""
        try:
            values = json_text.loads_object(arguments)
        except ValueError:  # cut short
            return "", ""
        # A model may name the only argument after what it holds, such as `patch`.
        value = next(iter(values.values())) if len(values) == 1 else values.get("input", values)
        text = value if isinstance(value, str) else json_text.dumps(value)
        return text, text
