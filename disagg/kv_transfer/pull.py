"""The receiver's side of a KV transfer: one call of Prefill.Run, or of Prefixes.Lend."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import grpc

from disagg.common import rpc
from disagg.kv_transfer import errors
from disagg.kv_transfer.checksum import EventChecksum
from disagg.kv_transfer.errors import TransferError
from disagg.kv_transfer.manifest import CacheLocation, manifest_of
from disagg.kv_transfer.rank_receiver import RankReceiver
from disagg.kv_transfer.receiver import OnMoved, Receiver, receiving
from disagg.kv_transfer.senders import Senders
from disagg.v1.worker_pb2 import (
    FirstToken,
    Manifest,
    Pool,
    PrefillEvent,
    PrefillRequest,
    ReceiveStart,
)

RUN, LEND = "/disagg.v1.Prefill/Run", "/disagg.v1.Prefixes/Lend"
_SLOWEST_CLOCK = 0.999  # ours, against the sender's
RankReceivers = Callable[[ReceiveStart, OnMoved], list[RankReceiver]]


async def pull(
    senders: Senders,
    rank_receivers: RankReceivers,
    address: str,
    request: PrefillRequest,
    location: CacheLocation,
    on_moved: OnMoved,
    on_first_token: Callable[[FirstToken, int], Awaitable[None]],
) -> None:
    """Pulls a request's KV cache and first token, on every rank. However it ends, no copy is left
    running. `on_first_token` is also told how many tokens the sender had cached."""
    began = time.monotonic()  # before the request can have arrived
    call = _Call(senders.channels.to(address), request)
    try:
        await call.write(request)
        manifest = (await call.expect("manifest")).manifest
        every_rank = _receivers(senders, rank_receivers, address, manifest, location, on_moved)
        async with every_rank as receivers:
            while (event := await call.expect("ready", "first_token")).HasField("ready"):
                for receiver in receivers:
                    receiver.fetch(event.ready)
            for receiver in receivers:
                receiver.fetch(None)
            await on_first_token(event.first_token, manifest.cached_tokens)
            for receiver in receivers:
                while not await receiver.settled(errors.STALL_SECONDS / 30):
                    await call.keep_open()
        if time.monotonic() - began > _SLOWEST_CLOCK * event.first_token.held_seconds:
            await call.finish()
    finally:
        call.cancel()


async def first_token_only(
    senders: Senders, address: str, request: PrefillRequest, on_taken: Callable[[], Awaitable[None]]
) -> tuple[FirstToken, int]:
    """Has a prompt prefilled, and leaves its KV cache there. Also returns the cached tokens."""
    call = _Call(senders.channels.to(address), request)
    try:
        await call.write(request)
        if await call.is_taken():
            await on_taken()
        cached_tokens = (await call.expect("manifest")).manifest.cached_tokens
        while (event := await call.expect("ready", "first_token")).HasField("ready"):
            pass
        return event.first_token, cached_tokens
    finally:
        call.cancel()


async def gather_replicas(
    senders: Senders, rank_receivers: RankReceivers, pools: Sequence[Pool], location: CacheLocation
) -> None:
    """After `pull`, each rank copies from its siblings the replicated pages that they pulled. This
    is a KV transfer like any other: it runs beside the steps, and never outlives its request."""
    if senders.copier.cache.layout.ranks == 1:
        return
    manifest = manifest_of(senders.copier.cache.layout, location, pools, 0)
    every_rank = _receivers(senders, rank_receivers, "", manifest, location, lambda *_: None)
    async with every_rank as receivers:
        for receiver in receivers:
            receiver.fetch(None)
        for receiver in receivers:
            await receiver.settled(None)


@asynccontextmanager
async def _receivers(
    senders: Senders,
    rank_receivers: RankReceivers,
    address: str,
    manifest: Manifest,
    location: CacheLocation,
    on_moved: OnMoved,
) -> AsyncIterator[list[Receiver | RankReceiver]]:
    """One for each rank of this group. On exit none of them writes any more."""
    async with AsyncExitStack() as stack:
        start = ReceiveStart(address=address, manifest=manifest, **location._asdict())
        others = rank_receivers(start, on_moved)  # first, so that all ranks connect at once
        for other in others:
            stack.push_async_callback(other.close)
        own = receiving(senders, address, manifest, location, on_moved)
        yield [await stack.enter_async_context(own), *others]


class _Call:
    def __init__(self, channel: rpc.Channel, request: PrefillRequest) -> None:
        method = LEND if request.page_hashes else RUN
        self._call = channel.stream_stream(method, PrefillRequest.SerializeToString)()
        self._checksum, self.cancel = EventChecksum(request), self._call.cancel

    async def write(self, request: PrefillRequest) -> None:
        async with _translating():
            with suppress(asyncio.InvalidStateError):  # it has ended, and the next read says how
                await self._call.write(request)

    async def keep_open(self) -> None:
        """Tells the sender that the copies go on. If it is lost, there is no point in them."""
        if self._call.done():
            await self._read()
            raise TransferError("refused", "the sender let go of the KV cache")
        await self.write(PrefillRequest())

    async def is_taken(self) -> bool:
        """Whether the sender has queued the request. If not, the next read says why."""
        async with _translating():
            return rpc.ACCEPTED in await self._call.initial_metadata()

    async def expect(self, *kinds: str) -> PrefillEvent:
        event = await self._read()
        if event is None or event.WhichOneof("event") not in kinds:
            raise TransferError("corrupt", f"the {kinds[-1].replace('_', ' ')} never arrived")
        return event

    async def finish(self) -> None:
        """Ends the call. It returns only if the sender has held the KV cache until now."""
        async with _translating():
            await self._call.done_writing()
        if await self._read() is not None:
            raise TransferError("corrupt", "a message came after the first token")

    async def _read(self) -> PrefillEvent | None:
        while True:
            async with _translating():
                message = await self._call.read()
            if not isinstance(message, bytes):
                return None
            if message:
                return self._checksum.decode(message)


@asynccontextmanager
async def _translating() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(errors.STALL_SECONDS):
            yield
    except TimeoutError:
        raise TransferError("stalled", f"nothing moved for {errors.STALL_SECONDS:g} s") from None
    except grpc.aio.AioRpcError as error:
        verdict = rpc.verdict_in(error)
        if verdict is None:
            raise TransferError("unreachable", error.details() or error.code().name) from None
        if verdict.code == grpc.StatusCode.INTERNAL:  # the model's failure, not the KV transfer's
            raise verdict from None
        differ = verdict.code == grpc.StatusCode.FAILED_PRECONDITION
        raise TransferError("mismatch" if differ else "refused", str(verdict)) from None
