"""A rank other than its group's driver: runs the driver's steps, and moves its own KV cache."""

import asyncio
from functools import partial

import grpc

from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.engine.runner.driver import run_worker_rank
from disagg.engine.thread import StepThread
from disagg.kv_transfer.rank_receiver import receive_for_driver
from disagg.v1.worker_pb2 import AttendRequest, RankInfo, ReceiveReport
from disagg.v1.worker_pb2_grpc import add_RankServicer_to_server
from disagg.worker.rank import Rank


class WorkerRank(StepThread):
    def __init__(
        self, rank: Rank, credentials: ClusterCredentials, cpu_threads: int | None = None
    ) -> None:
        self.rank, self._listener = rank, rpc.Listener.internal(credentials)
        add_RankServicer_to_server(self, self._listener.server)
        assert rank.engine.group
        steps = partial(run_worker_rank, rank.engine.runner, rank.engine.group)
        super().__init__(steps, cpu_threads)

    async def listen(self, host: str) -> None:
        await self.rank.listen(host)
        await self.rank.introduce(await self._listener.start(host))

    async def stop(self) -> None:
        """Stops serving, after the driver rank has stopped."""
        await asyncio.to_thread(self._thread.join)
        await self._listener.server.stop(None)
        await self.rank.stop()
        await asyncio.to_thread(self.rank.engine.close)

    async def Attend(self, request: AttendRequest, context: grpc.aio.ServicerContext) -> None:
        try:
            await context.write(RankInfo(pool=self.rank.pool))
            await asyncio.shield(self.ended)
        finally:
            self._end(None)

    async def Receive(self, _: object, context: grpc.aio.ServicerContext) -> ReceiveReport:
        return await receive_for_driver(self.rank.senders, context)
