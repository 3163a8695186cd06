"""The driver rank's gRPC clients of its worker ranks, of which there may be none."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from functools import partial

import grpc

from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.kv_transfer.rank_receiver import RankReceiver
from disagg.kv_transfer.receiver import OnMoved
from disagg.v1.worker_pb2 import AttendRequest, Pool, ReceiveStart
from disagg.v1.worker_pb2_grpc import RankStub


class RankClients:
    def __init__(
        self, credentials: ClusterCredentials, on_lost: Callable[[Exception], None]
    ) -> None:
        """`on_lost` must stop the engine: the worker cannot go on without one of its ranks."""
        self.pools: list[Pool] = []  # of every rank of the group that has one, the driver's first
        self._credentials, self._on_lost = credentials, on_lost
        self._channels: list[rpc.Channel] = []
        self._watches: list[asyncio.Task[None]] = []

    async def attend(self, addresses: Sequence[str]) -> None:
        """Opens a lasting call to each of ranks 1 and up, whose keepalives detect its loss."""
        for rank, address in enumerate(addresses, 1):
            self._channels.append(rpc.Channel(address, self._credentials))
            call = RankStub(self._channels[-1]).Attend(AttendRequest())
            if (info := await call.read()).HasField("pool"):
                self.pools.append(info.pool)
            self._watches.append(asyncio.create_task(self._watch(rank, call)))

    def rank_receivers(self, start: ReceiveStart, on_moved: OnMoved) -> list[RankReceiver]:
        return [
            RankReceiver(channel, start, on_moved, partial(self._lose, rank))
            for rank, channel in enumerate(self._channels, 1)
        ]

    async def close(self) -> None:
        for watch in self._watches:
            watch.cancel()
        for channel in self._channels:
            await channel.close()

    async def _watch(self, rank: int, call: grpc.aio.UnaryStreamCall) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError):
            await call.read()
        self._lose(rank)

    def _lose(self, rank: int) -> None:
        self._on_lost(ConnectionError(f"rank {rank} has died, or is frozen or cut off"))
