"""A worker rank (any but rank 0): runs the driver's steps, and transfers its own KV cache."""

import asyncio
import os
import threading

import grpc
import torch

from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.engine.runner.driver import run_worker_rank
from disagg.kv_transfer.rank_receiver import receive_for_driver
from disagg.v1.worker_pb2 import AttendRequest, RankInfo, ReceiveReport
from disagg.v1.worker_pb2_grpc import add_RankServicer_to_server
from disagg.worker.rank import Rank


class WorkerRank:
    def __init__(
        self, rank: Rank, credentials: ClusterCredentials, cpu_threads: int | None = None
    ) -> None:
        self.rank, self._listener = rank, rpc.Listener.internal(credentials)
        add_RankServicer_to_server(self, self._listener.server)
        self._loop = asyncio.get_running_loop()
        # Gives None if the driver stopped or went away, or else the error that ended the steps.
        self.ended: asyncio.Future[Exception | None] = self._loop.create_future()
        self._thread = threading.Thread(None, self._run, "engine", (cpu_threads,), daemon=True)
        self._thread.start()

    async def listen(self, host: str) -> str:
        self.rank.listen(host)
        return await self._listener.start(host)

    async def stop(self) -> None:
        """Stops serving, after the driver rank has stopped."""
        await asyncio.to_thread(self._thread.join)
        await self._listener.server.stop(None)
        await self.rank.stop()

    async def Attend(self, request: AttendRequest, context: grpc.aio.ServicerContext) -> None:
        info = RankInfo(pid=os.getpid(), pool=self.rank.pool, fingerprint=self.rank.fingerprint)
        try:
            await context.write(info)
            await asyncio.shield(self.ended)
        finally:
            self._end(None)

    async def Receive(self, _: object, context: grpc.aio.ServicerContext) -> ReceiveReport:
        return await receive_for_driver(self.rank.senders, context)

    def _run(self, cpu_threads: int | None) -> None:
        failure, engine = None, self.rank.engine
        assert engine.group
        try:
            if cpu_threads:
                torch.set_num_threads(cpu_threads)
            run_worker_rank(engine.runner, engine.group)
        except Exception as error:
            failure = error
        self._loop.call_soon_threadsafe(self._end, failure)

    def _end(self, failure: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(failure)
