"""Counts a request's values before it is parsed. Parsed, each takes far more than its bytes."""

from functools import cache
from typing import Any

import grpc
import numpy as np

from disagg.common.rpc import CallError
from disagg.v1.inference_pb2 import GenerateRequest

MAX_OBJECTS, MAX_STRINGS, MAX_VALUES = 100_000, 400_000, 1_500_000
# Converting and rendering an object takes about as long as tokenizing this much text.
OBJECT_BYTES = 128
_PIECE = 64 << 10
_VARINT, _LENGTH_DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_PACKED = object()


class TooLarge(CallError):
    """A request past a limit on its size. Over HTTP it is a 413, since a retry cannot help."""

    def __init__(self, what: str) -> None:
        super().__init__(grpc.StatusCode.RESOURCE_EXHAUSTED, f"the request has {what}")


class Counts:
    """Running totals for one request. Raises TooLarge as soon as one passes its limit."""

    def __init__(self) -> None:
        self.objects = self._strings = self._values = 0
        self._quotes, self._escape = 0, b""

    def add_json(self, piece: bytes) -> None:
        """Counts the next piece of a JSON text, which may be cut anywhere and need not be valid."""
        plain = (self._escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" * plain.endswith(b"\\")
        parts = plain.split(b'"')
        outside = b"".join(parts[self._quotes % 2 :: 2])
        before, self._quotes = self._quotes, self._quotes + len(parts) - 1
        objects = outside.count(b"{") + outside.count(b"[")
        self._add(objects, self._quotes // 2 - before // 2, outside.count(b","))

    def add_json_fields(self, request: GenerateRequest) -> None:
        """Counts the JSON that a request holds as text."""
        chat = request.chat
        self._add_text(chat.template_kwargs)
        for tool in chat.tools:
            self._add_text(tool.parameters)
        for message in chat.messages:
            for call in message.tool_calls:
                self._add_text(call.arguments)

    def add_protobuf(self, data: memoryview, kind: Any = GenerateRequest.DESCRIPTOR) -> None:
        """Counts a serialized message. What is malformed is left for the parser to refuse."""
        at, end, fields = 0, len(data), _fields(kind)
        while at < end:
            tag, at = (data[at], at + 1) if data[at] < 128 else _varint(data, at)
            if tag & 7 != _LENGTH_DELIMITED:
                is_varint = tag & 7 == _VARINT
                at = _varint(data, at)[1] if is_varint else at + _FIXED_BYTES.get(tag & 7, 0)
                self._add(values=1)
                continue
            length, at = (data[at], at + 1) if at < end and data[at] < 128 else _varint(data, at)
            inner, first, at = fields.get(tag >> 3 & 0x1FFFFFFF), at, at + length
            if inner is None:
                self._add(0, 1)
            elif inner is _PACKED:  # each number ends in a byte below 128
                self._add(0, 1, int(np.count_nonzero(np.frombuffer(data[first:at], "u1") < 128)))
            else:
                self._add(1)
                self.add_protobuf(data[first:at], inner)

    def _add_text(self, text: str) -> None:
        self._quotes, self._escape = 0, b""
        for start in range(0, len(text), _PIECE):
            self.add_json(text[start : start + _PIECE].encode())

    def _add(self, objects: int = 0, strings: int = 0, values: int = 0) -> None:
        self.objects += objects
        self._strings += strings
        self._values += values
        if self.objects > MAX_OBJECTS:
            raise TooLarge(f"more than {MAX_OBJECTS} objects and arrays")
        if self._strings > MAX_STRINGS:
            raise TooLarge(f"more than {MAX_STRINGS} strings and keys")
        if self._values > MAX_VALUES:
            raise TooLarge(f"more than {MAX_VALUES} values")


@cache
def _fields(kind: Any) -> dict[int, Any]:
    """By number, each field's message type, or _PACKED. Strings are left out."""
    others = (field for field in kind.fields if field.type != field.TYPE_STRING)
    return {field.number: field.message_type or _PACKED for field in others}


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number at `at`, and where it ends."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    return 0, len(data)
