"""Both ends of Rank.Receive: the driver rank has a worker rank pull its share of a KV transfer."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import cast

import grpc

from disagg.common import rpc
from disagg.common.metrics import TransferFailure, Transport
from disagg.kv_transfer.copier import despite_cancellation
from disagg.kv_transfer.errors import TransferError
from disagg.kv_transfer.manifest import CacheLocation
from disagg.kv_transfer.receiver import OnMoved, receiving
from disagg.kv_transfer.senders import Senders
from disagg.v1.worker_pb2 import Ready, ReceiveCommand, ReceiveReport, ReceiveStart
from disagg.v1.worker_pb2_grpc import RankStub


class RankReceiver:
    """The driver's proxy for a worker rank's Receiver. The call is never cancelled, as only its
    answer shows that the rank has stopped writing. Without an answer, the worker must restart."""

    def __init__(
        self,
        channel: rpc.Channel,
        start: ReceiveStart,
        on_moved: OnMoved,
        on_lost: Callable[[], None],
    ) -> None:
        self._commands: asyncio.Queue[ReceiveCommand | None] = asyncio.Queue()
        self._commands.put_nowait(ReceiveCommand(start=start))
        self._report = asyncio.create_task(self._run(channel, on_moved, on_lost))

    def fetch(self, ready: Ready | None) -> None:
        self._commands.put_nowait(ReceiveCommand(ready=ready))

    async def settled(self, seconds: float | None) -> bool:
        done, _ = await asyncio.wait([self._report], timeout=seconds)
        if done and (report := self._report.result()).failure:
            raise TransferError(cast(TransferFailure, report.failure), report.message)
        return bool(done)

    async def close(self) -> None:
        self._commands.put_nowait(None)
        await despite_cancellation(self._report.done)

    async def _run(
        self, channel: rpc.Channel, on_moved: OnMoved, on_lost: Callable[[], None]
    ) -> ReceiveReport:
        async def commands() -> AsyncIterator[ReceiveCommand]:
            while (command := await self._commands.get()) is not None:
                yield command

        try:
            report = await RankStub(channel).Receive(commands())
        except grpc.aio.AioRpcError as error:
            on_lost()
            return ReceiveReport(failure="unreachable", message=f"a rank: {error.details()}")
        for transport, count in report.moved_bytes.items():
            on_moved(cast(Transport, transport), count)
        return report


async def receive_for_driver(senders: Senders, context: grpc.aio.ServicerContext) -> ReceiveReport:
    start, moved = (await context.read()).start, Counter[str]()
    location = CacheLocation(start.pages, start.slot, start.skipped_pages)
    report = ReceiveReport(failure="refused", message="rank 0 gave up")
    try:
        async with receiving(
            senders, start.address, start.manifest, location, lambda t, n: moved.update({t: n})
        ) as receiver:
            while isinstance(command := await context.read(), ReceiveCommand):
                receiver.fetch(command.ready if command.HasField("ready") else None)
                if not command.HasField("ready"):
                    copies = asyncio.create_task(receiver.settled(None))
                    given_up = asyncio.ensure_future(context.read())
                    await asyncio.wait([copies, given_up], return_when=asyncio.FIRST_COMPLETED)
                    given_up.cancel()
                    if not copies.cancel() and copies.result():
                        report.Clear()
                    break
    except TransferError as error:
        report.failure, report.message = error.reason, str(error)
    report.moved_bytes.update(moved)
    return report
