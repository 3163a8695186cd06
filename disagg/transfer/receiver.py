"""Copies one hand-over's cache as it becomes ready."""

import asyncio
import math

from prometheus_client import Counter

from disagg.transfer.copier import Copier, Landing
from disagg.transfer.manifest import Cargo
from disagg.transfer.source import Source
from disagg.v1.worker_pb2 import Ready
from disagg_kernels.copy import Runs


class Receiver:
    """It has at most `source.lanes` copies queued, so a long prompt holds up no other."""

    def __init__(self, cargo: Cargo, source: Source, copier: Copier, moved: Counter) -> None:
        self._cargo, self._source, self._landing = cargo, source, Landing(copier)
        self._moved_bytes = moved.labels(source.transport)
        self._lanes = asyncio.Semaphore(source.lanes)
        self._copies: list[asyncio.Task[None]] = []

    def fetch(self, ready: Ready) -> None:
        self._begin(self._cargo.take(ready.pages, ready.layers * self._source.by_layer))

    def fetch_rest(self) -> None:
        self._begin(self._cargo.take(0, math.inf))

    async def settled(self, seconds: float) -> bool:
        """Whether every copy so far has ended within this time. Raises the error of any."""
        if self._copies:
            done, pending = await asyncio.wait(
                self._copies, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION
            )
            for copy in done:
                copy.result()
            self._copies = list(pending)
        return not self._copies

    async def close(self) -> None:
        """Afterwards nothing is written to the request's cache."""
        for copy in self._copies:
            if not copy.cancel() and not copy.cancelled():
                copy.exception()  # or it would be logged
        await self._landing.close()

    def _begin(self, runs: Runs) -> None:
        if len(runs.sizes):
            self._copies += map(asyncio.create_task, map(self._copy, self._source.split(runs)))

    async def _copy(self, runs: Runs) -> None:
        async with self._lanes:
            loop, source = asyncio.get_running_loop(), self._source
            await loop.run_in_executor(source.threads, source.copy, runs, self._landing)
        self._moved_bytes.inc(int(runs.sizes.sum()))
