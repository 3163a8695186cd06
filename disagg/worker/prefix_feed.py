"""Streams what a worker's prefix cache stores and evicts to the gateways that watch it."""

import asyncio
from collections.abc import Awaitable, Callable, Collection

import numpy as np

from disagg.common.page_hashes import page_ids
from disagg.engine.thread import EngineThread
from disagg.kv_cache.moves import Kind
from disagg.v1.worker_pb2 import PrefixChanges

BATCH_SECONDS = 0.05  # between a watcher's messages, so that a busy worker sends few


class _Watcher:
    def __init__(self) -> None:
        self.changed = (
            set[int](),
            set[int](),
        )  # ids of pages and of snapshots, since the last message
        self.woken = asyncio.Event()


class PrefixFeed:
    """A copy of the cache's ids on the event loop. A slow watcher costs a set, not a queue."""

    def __init__(self, thread: EngineThread) -> None:
        self._ids, self._watchers, self._closed = (set[int](), set[int]()), set[_Watcher](), False
        if prefixes := thread.engine.scheduler.prefixes:
            loop = asyncio.get_running_loop()
            prefixes.catalog.listener = lambda *news: loop.call_soon_threadsafe(self._apply, *news)
            thread.call(prefixes.catalog.update)  # what the disk had at start-up

    async def follow(
        self, most_pages: int, send: Callable[[PrefixChanges], Awaitable[None]]
    ) -> None:
        """Sends all, then the changes, until closed. Of a large cache it sends a sample."""
        self._watchers.add(watcher := _Watcher())
        one_in, (pages, snapshots) = 0, self._ids
        try:
            while not self._closed:
                watcher.woken.clear()
                changed, watcher.changed = watcher.changed, (set(), set())
                message = PrefixChanges()
                if not one_in or len(pages) > one_in * most_pages:
                    message.one_in = one_in = (
                        1 << (max(len(pages) - 1, 0) // most_pages).bit_length()
                    )
                    changed = pages, snapshots
                message.stored_pages.extend(_sample(changed[0] & pages, one_in))
                message.evicted_pages.extend(_sample(changed[0] - pages, one_in))
                message.stored_snapshots.extend(changed[1] & snapshots)
                message.evicted_snapshots.extend(changed[1] - snapshots)
                await send(message)
                await asyncio.sleep(BATCH_SECONDS)
                await watcher.woken.wait()
        finally:
            self._watchers.remove(watcher)

    def close(self) -> None:
        self._closed = True
        for watcher in self._watchers:
            watcher.woken.set()

    def _apply(self, kind: Kind, stored: list[bytes], evicted: list[bytes]) -> None:
        ids = self._ids[kind]
        changed = set(page_ids(stored)).difference(ids).union(ids.intersection(page_ids(evicted)))
        ids.symmetric_difference_update(changed)
        for watcher in self._watchers if changed else ():
            watcher.changed[kind].update(changed)
            watcher.woken.set()


def _sample(ids: Collection[int], one_in: int) -> list[int]:
    every = np.fromiter(ids, np.uint64, len(ids))
    return every[every % np.uint64(one_in) == 0].tolist()
