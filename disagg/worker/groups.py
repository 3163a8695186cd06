"""Rank 0's gRPC clients of its worker's other data-parallel groups, of which there may be none."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.v1.worker_pb2 import GetStatusRequest, WorkerStatus
from disagg.v1.worker_pb2_grpc import WorkerStub


class GroupClients:
    """`on_lost` must stop the engine: the groups share the experts, so all restart together."""

    def __init__(
        self, credentials: ClusterCredentials, on_lost: Callable[[Exception], None]
    ) -> None:
        self.latest: dict[int, WorkerStatus] = {}  # each group's last heartbeat
        self._channels, self._on_lost = rpc.Channels(credentials), on_lost
        self._stubs: list[WorkerStub] = []
        self._watches: list[asyncio.Task[None]] = []

    def attend(self, addresses: Sequence[str]) -> None:
        """Follows the heartbeats of groups 1 and up."""
        self._stubs = [WorkerStub(self._channels.to(address)) for address in addresses]
        self._watches = [asyncio.create_task(self._watch(*n)) for n in enumerate(self._stubs, 1)]

    async def ask(self, method: str, request: Any) -> list[Any]:
        """The answers of the groups that give one."""
        calls = (getattr(stub, method)(request) for stub in self._stubs)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    def release(self) -> None:
        """Stops following them, so that they can drain."""
        for watch in self._watches:
            watch.cancel()

    async def close(self) -> None:
        self.release()
        await self._channels.close()

    async def _watch(self, group: int, stub: WorkerStub) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError):
            async for status in stub.Heartbeat(GetStatusRequest()):
                self.latest[group] = status
        self._on_lost(ConnectionError(f"group {group} has died, or is frozen or cut off"))
