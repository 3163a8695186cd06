"""Writes JSON replies in pieces, so that a large one takes little memory and stalls no stream.

An iterator anywhere in a value is written as an array, and its items are made as they are sent.
"""

import asyncio
import contextlib
import json
import time
from array import array
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from aiohttp import web

# Only ASCII: some clients would take U+2028 or U+0085 for the end of a line.
_encode = json.JSONEncoder(separators=(",", ":")).encode
_TURN_SECONDS = 0.002  # of formatting, before other requests get the event loop
_SLICE = 1024  # of an array of numbers


async def write_json(request: web.Request, value: Any) -> web.StreamResponse:
    """Sends a non-streaming reply. One that is quick to format has a Content-Length."""
    response = web.StreamResponse(headers={"Content-Type": "application/json; charset=utf-8"})
    with contextlib.suppress(ConnectionError):  # the client has disconnected
        async for data, is_last in in_turns(json_pieces(value)):
            if not response.prepared:
                if is_last:
                    return web.Response(body=data, headers=response.headers)
                await response.prepare(request)
            await response.write(data)
    return response


def json_pieces(value: Any) -> Iterator[str]:
    if isinstance(value, array):
        for start in range(0, len(value), _SLICE):
            yield "[,"[start > 0] + _encode(value[start : start + _SLICE].tolist())[1:-1]
        yield "]" if value else "[]"
        return
    try:
        yield _encode(value)
    except TypeError:  # it is an iterator, or holds one
        is_object = isinstance(value, dict)
        yield "{" if is_object else "["
        for number, item in enumerate(value):
            yield "," * bool(number) + (f"{_encode(item)}:" if is_object else "")
            yield from json_pieces(value[item] if is_object else item)
        yield "}" if is_object else "]"


async def in_turns(pieces: Iterable[str]) -> AsyncIterator[tuple[bytes, bool]]:
    """Joins pieces of text, and yields the event loop between turns. The last is marked."""
    turn, began = list[str](), time.thread_time()
    for piece in pieces:
        turn.append(piece)
        may_be_due = len(turn) % 8 == 0 or len(piece) > _SLICE
        if may_be_due and time.thread_time() - began > _TURN_SECONDS:
            yield "".join(turn).encode(), False
            await asyncio.sleep(0)
            turn, began = [], time.thread_time()
    yield "".join(turn).encode(), True
