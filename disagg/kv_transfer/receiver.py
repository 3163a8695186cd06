"""Copies one rank's share of a KV transfer, as it becomes ready."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from disagg.common.metrics import Transport
from disagg.kv_transfer.copier import WriteGuard
from disagg.kv_transfer.manifest import CacheLocation, PendingCopies, pending_copies
from disagg.kv_transfer.senders import Senders
from disagg.kv_transfer.transports.base import Source
from disagg.v1.worker_pb2 import Manifest, Ready
from disagg_kernels.copy import Runs

OnMoved = Callable[[Transport, int], None]


class Receiver:
    """Runs the copies. At most `lanes` are queued on a source, so a long prompt delays no other."""

    def __init__(self, guard: WriteGuard, on_moved: OnMoved) -> None:
        self._guard, self._on_moved = guard, on_moved
        self._ways: list[tuple[PendingCopies, Source, asyncio.Semaphore]] = []
        self._copies: list[asyncio.Task[None]] = []

    def add(self, pending: PendingCopies, source: Source) -> None:
        self._ways.append((pending, source, asyncio.Semaphore(source.lanes)))

    def fetch(self, ready: Ready | None) -> None:
        """Starts the copies of what is `ready`, or with None of all that is left."""
        for pending, source, lanes in self._ways:
            reach = (ready.pages, ready.layers * source.by_layer) if ready else (0, math.inf)
            if len((runs := pending.take(*reach)).sizes):
                for share in source.split(runs):
                    self._begin(source, lanes, share)

    async def settled(self, seconds: float | None) -> bool:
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
        """Cancels the copies. Afterwards nothing is written to the request's KV cache."""
        for copy in self._copies:
            if not copy.cancel() and not copy.cancelled():
                copy.exception()  # or it would be logged
        await self._guard.close()

    def _begin(self, source: Source, lanes: asyncio.Semaphore, runs: Runs) -> None:
        async def finish(rest: Callable[[], None]) -> None:
            async with lanes:
                await asyncio.get_running_loop().run_in_executor(source.threads, rest)
            count()

        count = partial(self._on_moved, source.transport, int(runs.sizes.sum()))
        if rest := source.begin(runs, self._guard):
            self._copies.append(asyncio.create_task(finish(rest)))
        else:
            count()


@asynccontextmanager
async def receiving(
    senders: Senders, address: str, manifest: Manifest, location: CacheLocation, on_moved: OnMoved
) -> AsyncIterator[Receiver]:
    """A Receiver for a transfer from the worker at `address`, or with none from this rank's
    siblings. It is closed on exit."""
    receiver = Receiver(WriteGuard(senders.copier), on_moved)
    async with AsyncExitStack() as stack:
        ours = senders.copier.cache.map
        for pending in pending_copies(ours, senders.shard, location, manifest, not address):
            source = senders.source(address, pending.pool, pending.pool_bytes)
            receiver.add(pending, await stack.enter_async_context(source))
        stack.push_async_callback(receiver.close)
        yield receiver
