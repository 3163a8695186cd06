"""The Ray actor around a worker. Ray restarts the process; the controller then calls `start`."""

import asyncio
import importlib
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import ray

from disagg import hub
from disagg.cluster.placement import Share
from disagg.config import EngineConfig, Role
from disagg.errors import DisaggError
from disagg.logs import log_to_stderr
from disagg.v1.controller_pb2 import Endpoint

if TYPE_CHECKING:
    from disagg.worker.server import Worker

log = logging.getLogger(__name__)

# Idle OpenMP threads spin for milliseconds by default, on cores that the other role needs.
_OPENMP_SPINS = "500"


class WorkerSpec(NamedTuple):
    id: str
    role: Role
    config: EngineConfig
    folder: Path  # where the command found the model; another node may have to fetch its own
    share: Share


class WorkerActor:
    def __init__(self, spec: WorkerSpec) -> None:
        log_to_stderr(spec.id)
        self._spec, self._progress = spec, 0.0
        self._started: asyncio.Task[Endpoint] | None = None

    async def start(self) -> Endpoint | str:
        """Where the worker listens, or why it cannot. Calling it again changes nothing."""
        self._started = self._started or asyncio.create_task(self._start())
        try:
            return await asyncio.shield(self._started)
        except DisaggError as error:
            return str(error)
        except Exception as error:
            log.exception("failed to start")
            return f"{self._spec.id} failed to start: {error!r}"

    async def progress(self) -> float:
        return self._progress

    async def live(self) -> None:
        """Never returns: its caller learns of this process's death."""
        log.error("the engine stopped", exc_info=await self._worker.thread.ended)
        os._exit(1)

    async def _start(self) -> Endpoint:
        spec = self._spec
        os.environ.setdefault("GOMP_SPINCOUNT", _OPENMP_SPINS)
        # Imported here, so that the command and the controller never load torch.
        server = await asyncio.to_thread(importlib.import_module, "disagg.worker.server")
        folder = spec.folder
        if not folder.is_dir():
            folder = await asyncio.to_thread(hub.locate, spec.config.model, folder.name)
        self._worker: Worker = await server.Worker.load(
            spec.role, spec.config, folder, spec.share.gpus, spec.share.cpu_threads, self._report
        )
        return await self._worker.listen(ray.util.get_node_ip_address())

    def _report(self, progress: float) -> None:
        self._progress = progress
