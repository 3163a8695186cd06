"""The receiving end of one Prefill.Run call."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import grpc
from prometheus_client import Counter

from disagg import rpc
from disagg.transfer import errors
from disagg.transfer.errors import TransferError
from disagg.transfer.manifest import Cargo, Holding
from disagg.transfer.receiver import Receiver
from disagg.transfer.seal import Seal
from disagg.transfer.senders import Senders
from disagg.v1.worker_pb2 import FirstToken, PrefillEvent, PrefillRequest

RUN = "/disagg.v1.Prefill/Run"


async def pull(
    senders: Senders,
    address: str,
    request: PrefillRequest,
    holding: Holding,
    moved: Counter,
    on_first_token: Callable[[FirstToken, int], Awaitable[None]],
) -> None:
    """Returns once the first token and the whole cache have arrived. However it ends, no copy is
    left running. `on_first_token` is also told how many tokens the sender had cached."""
    call = _Call(senders.channels.to(address), request)
    try:
        await call.write(request)
        manifest = (await call.expect("manifest")).manifest
        cargo = Cargo(senders.copier.cache.map, holding, manifest)
        async with senders.source(address, manifest.pool, cargo.source.nbytes) as source:
            receiver = Receiver(cargo, source, senders.copier, moved)
            try:
                while (event := await call.expect("ready", "first_token")).HasField("ready"):
                    receiver.fetch(event.ready)
                receiver.fetch_rest()
                await on_first_token(event.first_token, manifest.cached_tokens)
                while not await receiver.settled(errors.STALL_SECONDS / 6):
                    await call.write(PrefillRequest())
            finally:
                await receiver.close()
        await call.finish()
    finally:
        call.cancel()


class _Call:
    def __init__(self, channel: rpc.Channel, request: PrefillRequest) -> None:
        self._call = channel.stream_stream(RUN, PrefillRequest.SerializeToString)()
        self._seal, self.cancel = Seal(request), self._call.cancel

    async def write(self, request: PrefillRequest) -> None:
        async with _translating():
            with suppress(asyncio.InvalidStateError):  # it has ended, and the next read says how
                await self._call.write(request)

    async def expect(self, *kinds: str) -> PrefillEvent:
        event = await self._read()
        if event is None or event.WhichOneof("event") not in kinds:
            raise TransferError("corrupt", f"the {kinds[-1].replace('_', ' ')} never arrived")
        return event

    async def finish(self) -> None:
        """Returns only if the sender has held the cache until now."""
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
                return self._seal.open(message)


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
        if verdict.code == grpc.StatusCode.INTERNAL:  # the model's failure, not the hand-over's
            raise verdict from None
        differ = verdict.code == grpc.StatusCode.FAILED_PRECONDITION
        raise TransferError("mismatch" if differ else "refused", str(verdict)) from None
