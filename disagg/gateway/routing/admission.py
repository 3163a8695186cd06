"""Admission control: bounds the memory, the parsing and the waiting of all requests together."""

import asyncio
import gc
import operator
import resource
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Self, TypeVar

import grpc

from disagg.common.host_memory import available_memory
from disagg.common.rpc import CallError
from disagg.common.settings import GatewayConfig

T = TypeVar("T")

# Each class of size has its own threads, so that a request never waits behind far larger ones.
LARGE_BYTES, HUGE_BYTES = 64 << 10, 4 << 20
# A refusal is found by parsing, or in a huge request by tokenizing, and must not be long in coming.
# So a request of this size waits only so long for either.
IMPATIENT_BYTES, WAIT_SECONDS = 1 << 20, 0.3
# A running request's memory, besides its tokens: its connections, mostly.
REQUEST_BYTES = 64 << 10


class Budget:
    """A number of bytes that requests share."""

    def __init__(self, limit: int, complaint: str) -> None:
        self.limit, self.used, self._complaint = limit, 0, complaint

    def take(self, count: int) -> None:
        if count > 0 and self.used + count > self.limit:
            raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, self._complaint)
        self.used += count


class Reservation:
    """One request's part of a budget, which it gives back on leaving the `with` block."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self.size = budget, 0

    def resize(self, size: int) -> None:
        self._budget.take(size - self.size)
        self.size = size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)


class Admission:
    def __init__(self, config: GatewayConfig) -> None:
        self.max_request_bytes = config.max_request_mib << 20
        mib = config.request_memory_mib or max(
            _available_memory() // 8 >> 20, 8 * config.max_request_mib
        )
        full = f"the gateway's memory for requests is full (--request-memory-mib {mib})"
        self.memory = Budget(mib << 20, full)
        # Room for the largest request, whose objects count too.
        room = self.max_request_bytes + (16 << 20)
        self._huge = Budget(room, f"the queue of requests over {HUGE_BYTES >> 20} MiB is full")
        # Parsing, which finds most faults, does not wait for tokenizing. Huge requests take turns
        # at both, since either may take 20 times their size.
        small, large, parser, huge = (ThreadPoolExecutor(n, "requests") for n in (4, 2, 1, 1))
        self._tokenizers, self._parsers = (small, large, huge), (small, parser, huge)
        self._max_queue, self._waiting = config.max_queue, 0

    @contextmanager
    def intake(self) -> Iterator[Callable[[int], None]]:
        """Holds a body that is being read. Call what it yields with the size so far; that raises
        CallError if there is no room."""
        with Reservation(self.memory) as memory, Reservation(self._huge) as huge:

            def resize(size: int) -> None:
                memory.resize(size)
                huge.resize(self._huge_share(size))

            yield resize

    async def parse(
        self, size: int, work: Callable[[], T], impatient_from: int = IMPATIENT_BYTES
    ) -> T:
        """Parses a request of this size, in a thread unless it is small."""
        if size <= LARGE_BYTES:
            return work()
        with Reservation(self.memory) as memory:
            memory.resize(size)
            return await self._run(self._parsers, size, work, size > impatient_from)

    async def tokenize(self, size: int, work: Callable[[], T]) -> T:
        """Renders and tokenizes a request in a thread. The caller has reserved its memory."""
        return await self._run(self._tokenizers, size, work, size > HUGE_BYTES)

    async def _run(
        self, by_size: Sequence[Executor], size: int, work: Callable[[], T], impatient: bool
    ) -> T:
        threads = by_size[(size > LARGE_BYTES) + (size > HUGE_BYTES)]
        pending = [work]  # a cancelled entry stays in the threads' queue, but its request must not
        try:
            with Reservation(self._huge) as huge:
                huge.resize(self._huge_share(size))
                call = _without_collections if size > HUGE_BYTES else operator.call
                queued = threads.submit(lambda: call(pending.pop()))
                result = asyncio.wrap_future(queued)
                try:
                    if impatient:
                        await asyncio.wait([result], timeout=WAIT_SECONDS)
                        if queued.cancel():
                            detail = "the queue of large requests is too long"
                            raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, detail)
                    return await result
                finally:
                    result.cancel()
                    del queued, result  # they hold the error, whose traceback holds this frame
        finally:
            pending.clear()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Holds a place in the queue of new requests that wait for a decode worker."""
        if self._waiting >= max(self._max_queue, 1):
            message = f"the queue is full (--max-queue {self._max_queue}), and no worker is ready"
            raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    def _huge_share(self, size: int) -> int:
        return min(size, self._huge.limit) if size > HUGE_BYTES else 0


def release(error: BaseException | None) -> None:
    """Drops a refusal's tracebacks. Their frames hold the request, in reference cycles that the
    garbage collector may not visit for a long time."""
    while error:
        error.__traceback__, error = None, error.__cause__ or error.__context__


def _without_collections(work: Callable[[], T]) -> T:
    """A garbage collection holds the GIL, for long while a huge request's objects exist."""
    gc.disable()
    try:
        return work()
    finally:
        gc.enable()


def _available_memory() -> int:
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    return min([available_memory(), *(n for n in limits if n != resource.RLIM_INFINITY)])
