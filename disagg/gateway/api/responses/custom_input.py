"""Reads a custom tool's raw input out of its call's JSON arguments, as they stream."""

import json
import re

from disagg.gateway.chat import json_text

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_OPENING = 64
# String contents, up to the closing quote or an incomplete escape. A surrogate pair is one escape.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89abAB])[\da-fA-F]{4}|(?:\\u[\da-fA-F]{4}){2})*+'
)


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
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        self._ended = self._unread.startswith('"')
        self._pieces.append(json.loads(f'"{whole[0]}"', strict=False))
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
