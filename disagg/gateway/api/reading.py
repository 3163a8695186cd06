"""Reads and parses an HTTP request's body, within the gateway's limits from its first byte."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from aiohttp import web

from disagg.common.rpc import CallError
from disagg.gateway.api.errors import ApiError
from disagg.gateway.core import GatewayCore
from disagg.gateway.request_size import OBJECT_BYTES, Counts, TooLarge
from disagg.gateway.routing.admission import Admission

T = TypeVar("T")

BODY_SECONDS, _DISCARD_SECONDS = 120, 10
_PIECE = 64 << 10


async def read_request(core: GatewayCore, request: web.Request, parse: Callable[[bytes], T]) -> T:
    """What `parse` makes of the JSON body. Every route with a body reads it through this. `parse`
    may run in a thread, and should return little of the parsed JSON, which is large."""
    try:
        source, size = await _read(core.admission, request)
        return await core.admission.parse(size, partial(parse, source))
    except (ApiError, CallError) as error:
        is_invalid = isinstance(error, ApiError | TooLarge)
        core.metrics.requests.labels("invalid" if is_invalid else "refused").inc()
        raise


async def refuse(request: web.Request, response: web.Response) -> web.Response:
    """Answers a request whose body may be unread. aiohttp would discard a compressed one without
    ever yielding the event loop."""
    if "Content-Encoding" in request.headers and not request.content.is_eof():
        with contextlib.suppress(ConnectionError, TimeoutError, web.RequestPayloadError):
            await response.prepare(request)
            await response.write_eof()
            async with asyncio.timeout(_DISCARD_SECONDS):
                while await request.content.read(_PIECE):
                    await asyncio.sleep(0)
        if not request.content.is_eof():
            request.protocol.force_close()
    return response


async def _read(admission: Admission, request: web.Request) -> tuple[bytes, int]:
    """The body, and its size with an allowance for each object."""
    limit, counts, pieces = admission.max_request_bytes, Counts(), list[bytes]()
    length = size = 0
    try:
        with admission.intake() as resize:
            async with asyncio.timeout(BODY_SECONDS):
                while max(length, request.content_length or 0) <= limit:
                    if not (piece := await request.content.read(_PIECE)):
                        return b"".join(pieces), size
                    counts.add_json(piece)
                    pieces.append(piece)
                    length += len(piece)
                    resize(size := length + OBJECT_BYTES * counts.objects)
                    if length > _PIECE:  # a compressed body never makes `read` wait
                        await asyncio.sleep(0)
    except TimeoutError:
        raise ApiError(f"the body did not arrive within {BODY_SECONDS} s", status=408) from None
    raise TooLarge(f"more than {limit} bytes (--max-request-mib)")
