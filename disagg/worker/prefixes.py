"""The Prefixes service: tells gateways what this worker has cached, and lends it to peers."""

import asyncio

import grpc

from disagg.common.page_hashes import HASH_BYTES, split_hashes
from disagg.common.rpc import CallError, aborting
from disagg.kv_transfer.checksum import EventChecksum
from disagg.kv_transfer.manifest import manifest_of
from disagg.kv_transfer.sending import read_request, until_closed, write
from disagg.v1.worker_pb2 import (
    FirstToken,
    Pool,
    PrefillEvent,
    Prefix,
    PrefixLength,
    WatchPrefixesRequest,
)
from disagg.worker.jobs import Jobs
from disagg.worker.peers import Peers, location_of
from disagg.worker.prefix_feed import PrefixFeed
from disagg.worker.rank import Rank

# The borrower can compute the prefix itself, so it is not kept waiting behind a step that hangs.
LEND_SECONDS = 10.0


class PrefixService:
    """It is served only with a prefix cache. A draining worker still lends."""

    def __init__(self, jobs: Jobs, rank: Rank, pools: list[Pool], peers: Peers) -> None:
        self._jobs, self._rank, self._pools, self._peers = jobs, rank, pools, peers
        self._prefixes, self.feed = rank.engine.scheduler.prefixes, PrefixFeed(jobs.thread)

    async def Watch(self, request: WatchPrefixesRequest, context: grpc.aio.ServicerContext) -> None:
        await self.feed.follow(max(request.most_pages, 1), context.write)

    async def Find(self, request: Prefix, context: grpc.aio.ServicerContext) -> PrefixLength:
        assert self._prefixes
        async with aborting(context):
            keys = _keys(request.page_hashes)
        return PrefixLength(pages=self._prefixes.lookup.longest(keys).usable)

    async def Lend(self, _: object, context: grpc.aio.ServicerContext) -> None:
        assert self._prefixes
        async with aborting(context):
            message = await read_request(context, self._rank.fingerprint)
            checksum, layout = EventChecksum(message), self._rank.engine.runner.cache.layout
            with self._peers.loan(_keys(message.page_hashes), lending=True) as (loan, answer):
                if not await _granted(answer):
                    raise CallError(grpc.StatusCode.NOT_FOUND, "the prefix cannot be lent now")
                manifest = manifest_of(layout, location_of(loan), self._pools, 0)
                for event in (
                    PrefillEvent(manifest=manifest),
                    PrefillEvent(first_token=FirstToken()),
                ):
                    checksum.encode(event)
                    await write(context, event)
                await until_closed(context)
        page_bytes, state_bytes = self._prefixes.tiers.unit_bytes
        lent = self._rank.engine.metrics.prefix_copies.labels("peer", "store")
        lent.inc(len(loan.keys) * page_bytes + state_bytes)

    async def Adopt(self, request: Prefix, context: grpc.aio.ServicerContext) -> PrefixLength:
        async with aborting(context):
            keys = _keys(request.page_hashes)
            if self._jobs.draining:
                raise CallError(grpc.StatusCode.UNAVAILABLE, "this worker is draining")
        return PrefixLength(pages=await self._peers.borrow(keys, request.address, least=1))


async def _granted(answer: asyncio.Queue[bool]) -> bool:
    try:
        return await asyncio.wait_for(answer.get(), LEND_SECONDS)
    except TimeoutError:
        return False


def _keys(joined: bytes) -> list[bytes]:
    if not joined or len(joined) % HASH_BYTES:
        message = f"page_hashes must be one or more hashes of {HASH_BYTES} bytes"
        raise CallError(grpc.StatusCode.INVALID_ARGUMENT, message)
    return split_hashes(joined)
