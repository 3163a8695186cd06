"""A worker: one engine behind a gRPC server. It knows nothing of Ray."""

import asyncio
import os
import time
from collections.abc import Callable
from pathlib import Path

from disagg import rpc
from disagg.cache.pools import private_memory
from disagg.config import EngineConfig, Role
from disagg.engine.startup import start_engine
from disagg.engine.thread import EngineThread
from disagg.keys import ClusterKeys
from disagg.transfer.copier import Copier
from disagg.transfer.fingerprint import fingerprint
from disagg.transfer.mapped import Export
from disagg.transfer.senders import Senders
from disagg.transfer.wire import READ, SERVER_THREADS, MemoryService
from disagg.v1 import worker_pb2_grpc
from disagg.v1.controller_pb2 import Endpoint
from disagg.worker.decode import DecodeService
from disagg.worker.jobs import Jobs
from disagg.worker.prefill import PrefillService
from disagg.worker.reports import Reports

_FLUSH_SECONDS = 5.0


class Worker:
    def __init__(
        self,
        jobs: Jobs,
        copier: Copier,
        export: Export | None,
        identity: dict[str, str],
        config: EngineConfig,
        keys: ClusterKeys,
    ) -> None:
        """A prefill worker is one with an `export`."""
        self.thread, self._jobs, self._identity, self._export = jobs.thread, jobs, identity, export
        self._listener = rpc.Listener.internal(keys)
        self.senders = Senders(copier, keys, may_map=config.kv_transport == "auto")
        self._server = self._listener.server
        worker_pb2_grpc.add_WorkerServicer_to_server(Reports(jobs), self._server)
        if export:
            PrefillService(jobs, identity, export.pool).add_to(self._server)
            read = MemoryService(copier, export.pool.id).read
            self._memory = rpc.ThreadedListener(keys, READ, read, SERVER_THREADS)
        else:
            service = DecodeService(jobs, identity, self.senders, config.local_prefill_below)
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
        export = Export(mappable=config.kv_transport == "auto") if role == "prefill" else None
        engine, loaded = await asyncio.to_thread(
            start_engine,
            config,
            folder,
            gpu_share,
            on_progress,
            decodes=role == "decode",
            allocate=export.allocate if export else private_memory,
        )
        cache = engine.runner.cache
        if export:
            export.describe(cache)
        copier = await asyncio.to_thread(Copier, cache)
        jobs = Jobs(EngineThread(engine, cpu_threads), config.max_queue)
        return cls(jobs, copier, export, fingerprint(loaded, cache.layout), config, keys)

    async def listen(self, host: str, port: int = 0) -> Endpoint:
        if self._export:
            self._export.pool.address = self._memory.start(host)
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
            page_size=engine.runner.cache.layout.page_size,
            prefix_pages=engine.runner.cache.pages if engine.scheduler.prefixes else 0,
        )

    async def drain(self, seconds: float) -> None:
        """Refuse new calls and wait for the open ones. Their callers move those that are left."""
        self._jobs.draining = True
        deadline = time.monotonic() + seconds
        while self.thread.open_requests and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        # A call that has ended here may still have messages on their way.
        await self._server.stop(None if self.thread.open_requests else _FLUSH_SECONDS)

    async def stop(self) -> None:
        await self._server.stop(None)
        if self._export:
            await self._memory.stop()
        await self.senders.close()
        await self.thread.stop()
