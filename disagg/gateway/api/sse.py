"""Server-sent events (SSE) for streaming responses, with keep-alives."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Self

from aiohttp import web

from disagg.gateway.api.writing import in_turns, json_pieces

# Clients and proxies close a connection that stays silent while its request queues or prefills.
KEEPALIVE_SECONDS = 5.0
_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}

Event = dict[str, Any]


class EventStream:
    """An SSE response. As a context manager, it sends keep-alives once `accepted` is set.

    Headers wait for the first event or keep-alive, so a refusal keeps its HTTP status: raise it
    unless `response.prepared`. Give `accepted` to `BatchRunner.run`, which sets it."""

    def __init__(
        self,
        request: web.Request,
        named: bool = False,
        keepalive: Callable[[], Sequence[Event]] | None = None,
    ) -> None:
        """If `named`, each event has its "type" in an `event:` line. `keepalive` makes the events
        to send after a silence; without it, a comment is sent."""
        self.response, self.accepted = web.StreamResponse(headers=_HEADERS), asyncio.Event()
        self._request, self._named, self._keepalive = request, named, keepalive
        self._lock, self._written_at = asyncio.Lock(), time.monotonic()

    async def __aenter__(self) -> Self:
        self._timer = asyncio.create_task(self._keep_alive())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._timer.cancel()

    async def send(self, events: Sequence[Event], *raw: str) -> None:
        """Sends JSON events and then `raw` ones."""
        if events or raw:
            await self._write(chain(self._format(events), (f"data: {line}\n\n" for line in raw)))

    def _format(self, events: Sequence[Event]) -> Iterator[str]:
        for event in events:
            yield f"event: {event['type']}\ndata: " if self._named else "data: "
            yield from json_pieces(event)
            yield "\n\n"

    async def _write(self, pieces: Iterable[str]) -> None:
        async with self._lock:
            if not self.response.prepared:
                await self.response.prepare(self._request)
            async for data, _ in in_turns(pieces):
                await self.response.write(data)
        self._written_at = time.monotonic()

    async def _keep_alive(self) -> None:
        await self.accepted.wait()
        with contextlib.suppress(ConnectionError):  # the client has disconnected
            while True:
                last = self._written_at
                await asyncio.sleep(last + KEEPALIVE_SECONDS - time.monotonic())
                if self._written_at == last:
                    make = self._keepalive
                    await self._write(self._format(make()) if make else [": working\n\n"])
