"""A gateway's copy of what one worker's prefix cache has, which that worker keeps up to date."""

import asyncio
import contextlib
import time
from collections.abc import Container, Sequence
from itertools import takewhile
from typing import NamedTuple

import grpc

from disagg.common import rpc
from disagg.v1.worker_pb2 import PrefixChanges, WatchPrefixesRequest
from disagg.v1.worker_pb2_grpc import PrefixesStub

# A follow-up may arrive before the worker's report, so what was just sent there counts this long.
GUESS_SECONDS = 1.0
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.25, 8.0


class Held(NamedTuple):
    """How much of a prompt a worker has."""

    pages: int = 0
    usable: int = 0  # as many of them as computing can go on from


class PrefixView:
    def __init__(self, has_state: bool) -> None:
        self._has_state, self._one_in = has_state, 1
        self._pages, self._snapshots = set[int](), set[int]()
        self._guesses, self._guessed_since = (set[int](), set[int]()), 0.0  # newer, older

    async def follow(self, channels: rpc.Channels, address: str, most_pages: int) -> None:
        """Watches the worker until cancelled. While it cannot, the view is empty."""
        delay = FIRST_RETRY_SECONDS
        while True:
            call = PrefixesStub(channels.to(address)).Watch(
                WatchPrefixesRequest(most_pages=most_pages)
            )
            try:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    async for changes in call:
                        self.apply(changes)
                        delay = FIRST_RETRY_SECONDS
            finally:
                call.cancel()
            self.apply(PrefixChanges(one_in=1))
            await asyncio.sleep(delay)
            delay = min(2 * delay, LONGEST_RETRY_SECONDS)

    def apply(self, changes: PrefixChanges) -> None:
        if changes.one_in:
            self._one_in, self._pages, self._snapshots = changes.one_in, set(), set()
        self._pages.update(changes.stored_pages)
        self._snapshots.update(changes.stored_snapshots)
        self._snapshots.difference_update(changes.evicted_snapshots)
        for pages in (self._pages, *self._guesses):
            pages.difference_update(changes.evicted_pages)

    def guess(self, ids: Sequence[int]) -> None:
        self._expire()
        self._guesses[0].update(ids)

    def held(self, ids: Sequence[int]) -> Held:
        self._expire()
        pages, limit = self._reported(ids)
        usable = pages
        if self._has_state:
            usable = next((n for n in range(limit, 0, -1) if ids[n - 1] in self._snapshots), 0)
        guessed = max(_run(ids, guesses) for guesses in self._guesses)
        return Held(max(pages, usable, guessed), max(usable, guessed))

    def _reported(self, ids: Sequence[int]) -> tuple[int, int]:
        """The fewest and the most leading pages that it may have. They differ with a sample."""
        if self._one_in == 1:
            return (count := _run(ids, self._pages)), count
        known = 0
        for number, page in enumerate(ids):
            if page in self._pages:
                known = number + 1
            elif page % self._one_in == 0:
                return known, number
        return known, len(ids)

    def _expire(self) -> None:
        if (age := time.monotonic() - self._guessed_since) > GUESS_SECONDS:
            older = self._guesses[0] if age < 2 * GUESS_SECONDS else set()
            self._guesses, self._guessed_since = (set(), older), time.monotonic()


def _run(ids: Sequence[int], present: Container[int]) -> int:
    return len(list(takewhile(present.__contains__, ids)))
