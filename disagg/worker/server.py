"""A worker: one engine behind a gRPC server. It knows nothing of Ray."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path

import grpc
from prometheus_client import generate_latest

from disagg import rpc
from disagg.config import EngineConfig, Role
from disagg.engine.engine import Engine
from disagg.engine.startup import start_engine
from disagg.engine.thread import EngineThread
from disagg.transfer.copier import Copier
from disagg.transfer.fingerprint import fingerprint
from disagg.v1 import worker_pb2, worker_pb2_grpc
from disagg.v1.controller_pb2 import Endpoint
from disagg.worker.decode import DecodeService
from disagg.worker.jobs import Jobs
from disagg.worker.prefill import PrefillService


class Worker:
    def __init__(self, role: Role, jobs: Jobs, identity: dict[str, str]) -> None:
        self.thread = jobs.thread
        self._server, self._peers = rpc.new_server(), rpc.Channels()
        worker_pb2_grpc.add_WorkerServicer_to_server(_Reports(jobs.thread.engine), self._server)
        if role == "prefill":
            PrefillService(jobs, identity).add_to(self._server)
        else:
            service = DecodeService(jobs, identity, self._peers)
            worker_pb2_grpc.add_DecodeServicer_to_server(service, self._server)

    @classmethod
    async def load(
        cls,
        role: Role,
        config: EngineConfig,
        folder: Path,
        gpu_share: float = 1.0,
        cpu_threads: int | None = None,
        on_progress: Callable[[float], None] | None = None,
    ) -> "Worker":
        engine, loaded = await asyncio.to_thread(
            start_engine, config, folder, gpu_share, on_progress
        )
        cache = engine.runner.cache
        jobs = Jobs(EngineThread(engine, cpu_threads), Copier(cache.device), config.max_queue)
        return cls(role, jobs, fingerprint(loaded, cache.layout))

    async def listen(self, host: str, port: int = 0) -> Endpoint:
        address = rpc.listen(self._server, host, port)
        await self._server.start()
        engine, model = self.thread.engine, self.thread.engine.runner.model
        return Endpoint(
            address=address,
            pid=os.getpid(),
            max_model_len=engine.max_model_len,
            vocab_size=model.vocab_size,
            chunk_size=engine.chunk_size,
            device=model.device.type,
            dtype=str(model.dtype).removeprefix("torch."),
        )

    async def stop(self) -> None:
        await self._server.stop(None)
        await self._peers.close()
        await self.thread.stop()


class _Reports:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def GetStatus(
        self, request: worker_pb2.GetStatusRequest, context: grpc.aio.ServicerContext
    ) -> worker_pb2.WorkerStatus:
        scheduler = self._engine.scheduler
        return worker_pb2.WorkerStatus(
            pages=scheduler.pages.capacity,
            pages_in_use=scheduler.pages.in_use,
            slots=scheduler.slots.capacity,
            slots_in_use=scheduler.slots.in_use,
            requests_waiting=len(scheduler.waiting),
        )

    async def GetMetrics(
        self, request: worker_pb2.GetMetricsRequest, context: grpc.aio.ServicerContext
    ) -> worker_pb2.WorkerMetrics:
        return worker_pb2.WorkerMetrics(
            text=generate_latest(self._engine.metrics.registry).decode()
        )
