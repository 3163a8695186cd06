"""Reads tool-call arguments that the model writes as JSON, and passes them on as they come."""

import re
from collections.abc import Callable

from disagg.gateway.chat import json_text
from disagg.gateway.chat.formats.base import SPACE, ReplyFormat
from disagg.gateway.chat.parsing.events import OpenCall
from disagg.gateway.chat.parsing.scanner import END, CutShortError, Reading, Scanner

_LEXEME = re.compile(r'[^"\\{}\[\]\x00-\x1f]+|.', re.DOTALL)
# What formats put after the arguments. A brace too many or too few there changes no meaning.
_TAIL = re.compile(r"[\s}`]*")


class JsonStream:
    """Follows the strings and brackets of JSON text, up to a bracket that closes nothing."""

    def __init__(self, emit: Callable[[str], object]) -> None:
        self._emit, self._depth, self._escaped = emit, 0, False
        self.in_string = False
        self.inside, self.rest = list[str](), list[str]()  # the rest starts with that bracket

    def add(self, text: str) -> None:
        known = len(self.inside)
        for lexeme in _LEXEME.findall(text):
            if self._escaped:
                self._escaped = False
            elif lexeme == '"':
                self.in_string = not self.in_string
            elif not self.in_string:
                self._depth += (lexeme in ("{", "[")) - (lexeme in ("}", "]"))
            elif lexeme == "\\":
                self._escaped = True
            elif lexeme < " ":  # models write line breaks unescaped, which JSON forbids
                lexeme = json_text.dumps(lexeme)[1:-1]
            (self.rest if self.rest or self._depth < 0 else self.inside).append(lexeme)
        self._emit("".join(self.inside[known:]))


class JsonReader:
    """Reads the rest of a call, after its head."""

    def __init__(self, fmt: ReplyFormat, scanner: Scanner) -> None:
        self._fmt, self._scanner = fmt, scanner
        self._ends = (";",) if fmt.bare else (fmt.call_close, fmt.call_open, fmt.section_close)
        self._stream: JsonStream | None = None

    @property
    def in_value(self) -> bool:
        return bool(self._stream and self._stream.in_string)

    def read(self, call: OpenCall) -> Reading[bool]:
        """Returns whether the call is well formed."""
        return (yield from self._object(call.add)) is not None

    def read_named_last(self, call: OpenCall) -> Reading[bool]:
        """Reads a call that is one object, in any order. Its arguments may be in a string."""
        if (members := (yield from self._object(lambda _: None))) is None:
            return False
        name, arguments = members.pop("name", None), members.pop("arguments", {})
        try:
            arguments = json_text.loads(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            return False
        if members or not (isinstance(name, str) and isinstance(arguments, dict)):
            return False
        call.name = name
        call.add(json_text.dumps(arguments)[1:-1])
        return True

    def _object(self, emit: Callable[[str], object]) -> Reading[dict[str, object] | None]:
        """Gives `emit` what is between an object's braces. Returns the object if it is valid."""
        scanner, closed = self._scanner, False
        stream = self._stream = JsonStream(emit)
        if not (opened := (yield from scanner.match(SPACE + r"\{"))):
            stream.add("}")
        try:
            while (marker := (yield from scanner.until(self._ends, stream.add))) != END:
                if closed := not stream.in_string:
                    break
                stream.add(marker)
                scanner.skip_marker()
        except CutShortError:
            if not (opened and stream.rest):
                raise
            scanner.seek(scanner.length)
        if closed and marker in (self._fmt.call_close, ";"):
            scanner.skip_marker()
        self._stream, rest = None, "".join(stream.rest)
        if rest and not _TAIL.fullmatch(rest, 1):
            emit(rest)
            return None
        if not (opened or closed):  # no arguments is plain only if the call has its end
            return None
        try:
            return json_text.loads_object("{" + "".join(stream.inside) + rest[:1])
        except ValueError:
            return None
