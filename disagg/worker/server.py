"""A worker: one engine behind a gRPC server. It knows nothing of Ray."""

import asyncio
import os
import time
from collections.abc import Callable
from pathlib import Path

from disagg import rpc
from disagg.config import EngineConfig, Role
from disagg.engine.startup import start_engine
from disagg.engine.thread import EngineThread
from disagg.keys import ClusterKeys
from disagg.transfer.copier import Copier
from disagg.transfer.fingerprint import fingerprint
from disagg.v1 import worker_pb2_grpc
from disagg.v1.controller_pb2 import Endpoint
from disagg.worker.decode import DecodeService
from disagg.worker.jobs import Jobs
from disagg.worker.prefill import PrefillService
from disagg.worker.reports import Reports

_FLUSH_SECONDS = 5.0


class Worker:
    def __init__(self, role: Role, jobs: Jobs, identity: dict[str, str], keys: ClusterKeys) -> None:
        self.thread, self._jobs, self._identity = jobs.thread, jobs, identity
        self._listener, self._peers = rpc.Listener.internal(keys), rpc.Channels(keys)
        self._server = self._listener.server
        worker_pb2_grpc.add_WorkerServicer_to_server(Reports(jobs), self._server)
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
        keys: ClusterKeys,
        gpu_share: float = 1.0,
        cpu_threads: int | None = None,
        on_progress: Callable[[float], None] | None = None,
    ) -> "Worker":
        engine, loaded = await asyncio.to_thread(
            start_engine, config, folder, gpu_share, on_progress
        )
        cache = engine.runner.cache
        jobs = Jobs(EngineThread(engine, cpu_threads), Copier(cache.device), config.max_queue)
        return cls(role, jobs, fingerprint(loaded, cache.layout), keys)

    async def listen(self, host: str, port: int = 0) -> Endpoint:
        address = await self._listener.start(host, port)
        engine, model = self.thread.engine, self.thread.engine.runner.model
        return Endpoint(
            address=address,
            pid=os.getpid(),
            max_model_len=engine.max_model_len,
            vocab_size=model.vocab_size,
            chunk_size=engine.chunk_size,
            device=model.device.type,
            dtype=str(model.dtype).removeprefix("torch."),
            fingerprint=self._identity,
        )

    async def drain(self, seconds: float) -> None:
        """Refuse new calls and wait for the open ones. Their callers move those that are left."""
        self._jobs.draining = True
        deadline = time.monotonic() + seconds
        while self.thread.open_requests and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        # A call that has ended here may still have frames on their way.
        await self._server.stop(None if self.thread.open_requests else _FLUSH_SECONDS)

    async def stop(self) -> None:
        await self._server.stop(None)
        await self._peers.close()
        await self.thread.stop()
