"""Pulls cached prefixes from other workers, and passes ours on when this worker drains."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from functools import partial

import grpc
import numpy as np

from disagg.common.logs import fields
from disagg.common.metrics import Transport
from disagg.common.page_hashes import LEAST_PEER_PAGES, extend_hashes
from disagg.common.rpc import CallError
from disagg.engine.scheduler.loans import Loan
from disagg.engine.thread import EngineThread
from disagg.kv_transfer.errors import TransferError
from disagg.kv_transfer.manifest import CacheLocation
from disagg.kv_transfer.pull import gather_replicas, pull
from disagg.v1.worker_pb2 import FirstToken, Job, PrefillRequest, Prefix
from disagg.v1.worker_pb2_grpc import PrefixesStub
from disagg.worker.rank import Rank
from disagg.worker.rank_clients import RankClients

log = logging.getLogger(__name__)

FIND_SECONDS = 2.0
HEIR_SHARE = 0.5  # of a cache like ours, the most that each heir is given


class Peers:
    def __init__(self, thread: EngineThread, rank: Rank, rank_clients: RankClients) -> None:
        self._thread, self._rank, self._rank_clients = thread, rank, rank_clients
        self._prefixes, self._metrics = thread.engine.scheduler.prefixes, thread.engine.metrics
        self._page_size = thread.engine.runner.cache.layout.page_size
        self._pulls: dict[bytes, asyncio.Event] = {}  # by last page; set when the pull ends

    def cached_tokens(self, job: Job) -> int:
        """An estimate of how many of a job's tokens this worker need not compute."""
        usable = self._prefixes.lookup.longest(self._keys(job)).usable if self._prefixes else 0
        return usable * self._page_size

    async def borrow_for(self, job: Job, address: str) -> int:
        return await self.borrow(self._keys(job), address, LEAST_PEER_PAGES)

    async def borrow(self, keys: Sequence[bytes], address: str, least: int) -> int:
        """Pulls what the worker at `address` has of these pages into our cache, if that spares at
        least `least` of them, and is quicker. Returns the pages moved: 0 after any failure."""
        if not (self._prefixes and keys):
            return 0
        try:
            stub = PrefixesStub(self._rank.senders.channels.to(address))
            found = await stub.Find(Prefix(page_hashes=b"".join(keys)), timeout=FIND_SECONDS)
            if not (keys := keys[: found.pages]):
                return 0
            while other := self._pulls.get(keys[-1]):
                await other.wait()
            own, tiers = self._prefixes.lookup.longest(keys), self._prefixes.tiers
            missing = keys[min(own.found, len(keys) - 1) :]  # the last page names the state
            nbytes = len(missing) * tiers.unit_bytes[0] + tiers.unit_bytes[1]
            if (spared := len(keys) - own.usable) < least:
                return 0
            if tiers.speeds.saving(spared * self._page_size, {"peer": nbytes}) < 0:
                tiers.speeds.passed_over("peer")
                return 0
            self._pulls[keys[-1]] = asyncio.Event()
            try:
                return len(missing) * await self._pull(missing, address, nbytes)
            finally:
                self._pulls.pop(keys[-1]).set()
        except (grpc.aio.AioRpcError, CallError, TransferError) as error:
            reason = error.reason if isinstance(error, TransferError) else "unreachable"
            if reason != "refused":  # it may have evicted the prefix, or have no room to load it
                self._metrics.transfer_failures.labels(reason).inc()
                log.warning("no prefix from the peer at %s", address, extra=fields(reason=reason))
            return 0

    async def hand_over(self, own_address: str, heirs: Sequence[str], seconds: float) -> None:
        """Has each heir pull some of our sequences, the latest first, for at most this long."""
        if not self._prefixes:
            return
        sequences, loop = asyncio.Queue[list[bytes]](), asyncio.get_running_loop()
        known, moved = self._prefixes.catalog.sequences, 0
        room = HEIR_SHARE * self._prefixes.tiers.page_capacity

        def list_sequences() -> None:
            loop.call_soon_threadsafe(sequences.put_nowait, list(known.values()))

        async def give(heir: str, left: list[bytes]) -> None:
            nonlocal moved
            stub, given = PrefixesStub(self._rank.senders.channels.to(heir)), 0
            while left and given < room:
                prefix = Prefix(page_hashes=left.pop(), address=own_address)
                try:
                    pages = (await stub.Adopt(prefix)).pages
                except grpc.aio.AioRpcError:  # it is gone, or draining too
                    return left.append(prefix.page_hashes)
                given, moved = given + pages, moved + pages

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                self._thread.call(list_sequences)
                left = await sequences.get()
                await asyncio.gather(*(give(heir, left) for heir in heirs))
        if moved:
            log.info("passed %d cached tokens on to other workers", moved * self._page_size)

    @contextlib.contextmanager
    def loan(
        self, keys: Sequence[bytes], lending: bool
    ) -> Iterator[tuple[Loan, asyncio.Queue[bool]]]:
        """Asks the engine for a loan, for as long as the block. The queue gets its answer."""
        assert self._prefixes
        answer, loop = asyncio.Queue[bool](), asyncio.get_running_loop()
        loan = Loan(keys, lending, lambda yes: loop.call_soon_threadsafe(answer.put_nowait, yes))
        self._thread.call(partial(self._prefixes.loans.add, loan))
        try:
            yield loan, answer
        finally:
            self._thread.call(partial(self._thread.engine.scheduler.end_loan, loan))

    async def _pull(self, keys: Sequence[bytes], address: str, nbytes: int) -> bool:
        assert self._prefixes
        senders, receivers = self._rank.senders, self._rank_clients.rank_receivers
        asked = PrefillRequest(fingerprint=self._rank.fingerprint, page_hashes=b"".join(keys))
        ready_at = 0.0

        async def on_ready(_: FirstToken, cached_tokens: int) -> None:
            nonlocal ready_at
            ready_at = time.perf_counter()

        with self.loan(keys, lending=False) as (loan, answer):
            if not await answer.get():
                return False
            location = location_of(loan)
            await pull(senders, receivers, address, asked, location, self._count_moved, on_ready)
            await gather_replicas(senders, receivers, self._rank_clients.pools, location)
            loan.filled = True
        self._prefixes.tiers.speeds.record_load("peer", nbytes, time.perf_counter() - ready_at)
        self._metrics.prefix_copies.labels("peer", "load").inc(nbytes)
        # The engine takes commands in order, so the prefix is published once this one has run.
        published, loop = asyncio.Event(), asyncio.get_running_loop()
        self._thread.call(partial(loop.call_soon_threadsafe, published.set))
        await published.wait()
        return True

    def _keys(self, job: Job) -> list[bytes]:
        """The hashes of the pages that a job could reuse."""
        if not self._prefixes or (
            job.HasField("prompt_logprobs") and len(job.tokens) == job.prompt_length
        ):
            return []
        tokens, size = np.asarray(job.tokens, np.uint32), self._page_size
        keys = extend_hashes([], tokens, size, job.cache_salt, self._prefixes.ahead)
        return keys[: (len(tokens) - 1) // size]

    def _count_moved(self, transport: Transport, count: int) -> None:
        self._metrics.transfer_bytes.labels(transport).inc(count)


def location_of(loan: Loan) -> CacheLocation:
    return CacheLocation(loan.pages, loan.state.row if loan.state else 0, 0)
