"""The Ray actor around a worker. Ray restarts the process; the controller then calls `start`."""

import asyncio
import logging
import os
import signal
import threading
from typing import TYPE_CHECKING, Any, cast

import ray

from disagg.cluster.ray.placement_groups import placement_of
from disagg.cluster.ray.rank_actor import load_rank, on_each, prepare_rank, rank_actors
from disagg.cluster.spec import WorkerSpec
from disagg.common.errors import DisaggError
from disagg.common.logs import log_to_stderr
from disagg.v1.controller_pb2 import Endpoint

if TYPE_CHECKING:
    from disagg.worker.server import Worker

log = logging.getLogger(__name__)


def worker_actor(spec: WorkerSpec) -> Any:
    """Gets or starts a worker's actor. It is detached, so that it outlives the controller."""
    options = ray.remote(WorkerActor).options(
        name=spec.id,
        lifetime="detached",
        get_if_exists=True,
        max_restarts=-1,
        **placement_of(spec, rank=0),
    )
    return options.remote(spec)


def find_actor(name: str) -> Any:
    try:
        return ray.get_actor(name)
    except ValueError:
        return None


class WorkerActor:
    def __new__(cls, *arguments: object) -> "WorkerActor":
        """Installs the SIGTERM handler, since only this method runs on the main thread. Ray's own
        handler waits for every call to the actor, and `live` never ends."""
        actor = super().__new__(cls)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda *_: actor._on_sigterm())
        return actor

    def __init__(self, spec: WorkerSpec) -> None:
        log_to_stderr(spec.id, spec.config)
        self._loop = asyncio.get_running_loop()
        self._spec, self._progress, self._address = spec, 0.0, ""
        self._started: asyncio.Task[Endpoint] | None = None
        self._rank_actors: list[Any] = []
        self._heirs: list[str] = []

    async def start(self) -> Endpoint | str:
        """Loads the worker, once. Returns its endpoint, or an error message."""
        self._started = self._started or asyncio.create_task(self._start())
        try:
            return await asyncio.shield(self._started)
        except DisaggError as error:
            return str(error)
        except Exception as error:
            log.exception("failed to start")
            return f"{self._spec.id} failed to start: {error!r}"

    async def progress(self) -> float:
        """It answers only if every rank does, so that one that is frozen ends the start."""
        answers = (actor.__ray_ready__.remote() for actor in self._rank_actors)
        await asyncio.gather(*answers, return_exceptions=True)
        return self._progress

    async def live(self, address: str) -> None:
        """Blocks while the worker at `address` lives, so that the caller learns of its death."""
        if address == self._address:
            await asyncio.Event().wait()

    async def name_heirs(self, heirs: list[str]) -> None:
        """The workers that get its cached conversations, should a signal drain it."""
        self._heirs = heirs

    async def drain(self, seconds: float, heirs: list[str]) -> None:
        if self._address:
            step = self._spec.config.layout(self._spec.role).group_ranks
            others = (a.drain.remote(seconds, heirs) for a in self._rank_actors[step - 1 :: step])
            own = self._worker.drain(seconds, heirs)
            await asyncio.gather(own, *others, return_exceptions=True)

    def _on_sigterm(self) -> None:
        if not getattr(self, "_address", ""):
            os._exit(1)
        draining = self.drain(self._spec.config.drain_seconds, self._heirs)
        asyncio.run_coroutine_threadsafe(draining, self._loop).add_done_callback(
            lambda _: os._exit(1)
        )

    async def _start(self) -> Endpoint:
        spec, host = self._spec, ray.util.get_node_ip_address()
        self._rank_actors = actors = rank_actors(spec)
        folder, _ = await asyncio.gather(prepare_rank(spec), on_each(actors, "prepare"))
        from disagg.distributed.process_group import Rendezvous

        layout, timeout = spec.config.layout(spec.role), spec.config.step_timeout_seconds
        rendezvous = Rendezvous.first(layout, host, timeout) if actors else None

        async def start() -> Endpoint:
            loaded = await load_rank(spec, folder, on_progress=self._report, rendezvous=rendezvous)
            self._worker = cast("Worker", loaded)
            return await self._worker.listen(host)

        # The first rank to fail ends the start, since the others would only wait for it.
        endpoint, _ = await asyncio.gather(start(), on_each(actors, "start", rendezvous))
        self._address = endpoint.address
        return endpoint

    def _report(self, progress: float) -> None:
        self._progress = progress
