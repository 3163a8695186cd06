"""The Ray actors of a worker's ranks after the first.

Rank 0 is the worker's named actor. It owns the others, so Ray ends them with it, and it exits when
it loses one. Either way the whole group starts again, in the same placement group.
"""

import asyncio
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import ray

from disagg.cluster.process import import_worker, prepare_process, tune_process
from disagg.cluster.ray.placement_groups import placement_of
from disagg.cluster.ray.visible_gpus import visible_gpus
from disagg.cluster.spec import WorkerSpec
from disagg.common.errors import DisaggError, one_line
from disagg.common.logs import log_to_stderr

if TYPE_CHECKING:
    from disagg.distributed.process_group import Rendezvous
    from disagg.worker.server import Worker
    from disagg.worker.worker_rank import WorkerRank

log = logging.getLogger(__name__)


def rank_actors(spec: WorkerSpec) -> list[Any]:
    return [
        ray.remote(RankActor).options(**placement_of(spec, rank)).remote(spec, rank)
        for rank in range(1, spec.ranks)
    ]


async def on_each(actors: list[Any], method: str, *arguments: Any) -> None:
    """Calls a start-up method of the ranks after rank 0. The first to fail raises."""

    async def call(rank: int, actor: Any) -> None:
        try:
            await getattr(actor, method).remote(*arguments)
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), DisaggError):
                raise cause from None
            raise DisaggError(f"rank {rank} failed to start: {one_line(error)}") from None

    await asyncio.gather(*(call(rank, actor) for rank, actor in enumerate(actors, 1)))


async def prepare_rank(spec: WorkerSpec) -> Path:
    """Imports torch and fetches the checkpoint, which may take long, before the ranks meet."""
    prepare_process({**spec.environment, **visible_gpus()})
    # Imported here, so that the command and the controller never load torch.
    await asyncio.to_thread(import_worker)
    return await asyncio.to_thread(spec.local_folder)


async def load_rank(spec: WorkerSpec, folder: Path, **options: Any) -> "Worker | WorkerRank":
    """Loads a prepared rank. The process exits when its step loop ends."""
    from disagg.worker.server import Worker

    arguments = spec.role, spec.config, folder, spec.credentials, spec.share.cpu_threads
    loaded = await Worker.load(*arguments, gpu_share=spec.share.gpus, **options)
    tune_process()
    loaded.ended.add_done_callback(_exit)
    return loaded


class RankActor:
    async def __init__(self, spec: WorkerSpec, rank: int) -> None:  # type: ignore[misc]
        log_to_stderr(f"{spec.id}.{rank}", spec.config)
        self._spec, self._rank = spec, rank

    async def prepare(self) -> None:
        self._folder = await prepare_rank(self._spec)

    async def start(self, first: "Rendezvous") -> None:
        """Joins rank 0, loads, and listens."""
        host = ray.util.get_node_ip_address()
        rendezvous = first._replace(rank=self._rank, host=host, descriptor=None)
        self._loaded = await load_rank(self._spec, self._folder, rendezvous=rendezvous)
        await self._loaded.listen(host)

    async def drain(self, seconds: float, heirs: list[str]) -> None:
        """For the driver of a data-parallel group."""
        await cast("Worker", self._loaded).drain(seconds, heirs)


def _exit(ended: asyncio.Future[Exception | None]) -> None:
    if error := ended.result():
        log.error("the engine stopped", exc_info=error)
    os._exit(1)
