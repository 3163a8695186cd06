"""Server-sent events (SSE) for streaming responses."""

import asyncio
import time
from typing import Any

from aiohttp import web

from disagg.gateway.chat import json_text

# A tool call is buffered until it is complete, and a proxy may close an idle connection.
KEEPALIVE_SECONDS = 5.0
_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class EventStream:
    """An SSE response. Headers wait for the first event, so an earlier error keeps its status."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers=_HEADERS)
        self._request, self._lock, self._written_at = request, asyncio.Lock(), time.monotonic()

    async def send(self, events: list[dict[str, Any]], *raw: str) -> None:
        """Sends JSON events and then `raw` ones. With neither, it may send a keep-alive."""
        # Only ASCII: some clients would take U+2028 or U+0085 for the end of a line.
        lines = [json_text.dumps(e, ensure_ascii=True, separators=(",", ":")) for e in events]
        text = "".join(f"data: {line}\n\n" for line in (*lines, *raw))
        if not text and time.monotonic() - self._written_at < KEEPALIVE_SECONDS:
            return
        async with self._lock:
            if not self.response.prepared:
                await self.response.prepare(self._request)
            await self.response.write(text.encode() or b": working\n\n")
        self._written_at = time.monotonic()
