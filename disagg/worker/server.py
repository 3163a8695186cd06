"""A worker's gRPC server around one engine, on its driver rank. It does not depend on Ray."""

import asyncio
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.common.errors import ModelError
from disagg.common.settings import EngineConfig, Role
from disagg.engine.thread import EngineThread
from disagg.v1 import worker_pb2_grpc
from disagg.v1.controller_pb2 import Endpoint
from disagg.v1.worker_pb2 import Pool
from disagg.worker.decode import DecodeService
from disagg.worker.grammars import Grammars
from disagg.worker.jobs import Jobs
from disagg.worker.prefill import PrefillService
from disagg.worker.rank import Rank, load_rank
from disagg.worker.rank_clients import RankClients
from disagg.worker.status import StatusService

_FLUSH_SECONDS = 5.0


class Worker:
    def __init__(
        self,
        rank: Rank,
        config: EngineConfig,
        credentials: ClusterCredentials,
        cpu_threads: int | None,
        grammars: Grammars,
    ) -> None:
        self.rank, self.thread = rank, EngineThread(rank.engine, cpu_threads)
        self._jobs = jobs = Jobs(self.thread, config.max_queue, grammars)
        self._rank_clients = RankClients(credentials, self.thread.abandon)
        self._pools: list[Pool] = []
        self._listener = rpc.Listener.internal(credentials)
        self._server = self._listener.server
        worker_pb2_grpc.add_WorkerServicer_to_server(StatusService(jobs), self._server)
        if rank.pool:
            PrefillService(jobs, rank.fingerprint, self._pools).add_to(self._server)
        else:
            service = DecodeService(jobs, rank, self._rank_clients, config.local_prefill_below)
            worker_pb2_grpc.add_DecodeServicer_to_server(service, self._server)

    @classmethod
    async def load(
        cls,
        role: Role,
        config: EngineConfig,
        folder: Path,
        credentials: ClusterCredentials,
        cpu_threads: int | None = None,
        **options: Any,
    ) -> "Worker":
        rank = await asyncio.to_thread(load_rank, role, config, folder, credentials, **options)
        vocab_size = rank.engine.runner.model.vocab_size
        grammars = await asyncio.to_thread(Grammars.load, config, folder, vocab_size)
        return cls(rank, config, credentials, cpu_threads, grammars)

    async def listen(self, host: str, port: int = 0, ranks: Sequence[str] = ()) -> Endpoint:
        """Starts serving. `ranks` are the addresses of the worker ranks, in order."""
        await self._rank_clients.attend(ranks)
        infos = self._rank_clients.infos
        if any(info.fingerprint != self.rank.fingerprint for info in infos):
            raise ModelError("the ranks of one worker have loaded different checkpoints")
        self.rank.listen(host)
        if self.rank.pool:
            self._pools += [self.rank.pool, *(info.pool for info in infos)]
        address = await self._listener.start(host, port)
        engine, model = self.thread.engine, self.thread.engine.runner.model
        return Endpoint(
            address=address,
            pid=os.getpid(),
            follower_pids=[info.pid for info in infos],
            max_model_len=engine.max_model_len,
            vocab_size=model.vocab_size,
            chunk_size=engine.chunk_size,
            device=model.device.type,
            dtype=str(model.dtype).removeprefix("torch."),
            fingerprint=self.rank.fingerprint,
            page_size=engine.runner.cache.layout.page_size,
            prefix_pages=engine.runner.cache.pages if engine.scheduler.prefixes else 0,
        )

    async def drain(self, seconds: float) -> None:
        """Refuses new calls and waits for the open ones. Any that are left fail over."""
        self._jobs.draining = True
        deadline = time.monotonic() + seconds
        while self.thread.open_requests and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        # A call that has ended here may still have messages on their way.
        await self._server.stop(None if self.thread.open_requests else _FLUSH_SECONDS)

    async def stop(self) -> None:
        await self._server.stop(None)
        await self.rank.stop()
        await self.thread.stop()
        await self._rank_clients.close()
