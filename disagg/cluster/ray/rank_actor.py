"""The Ray actors of a worker's ranks after the first.

Rank 0 is the worker's named actor. It owns the others, so Ray ends them with it, and it exits when
it loses one. Either way the whole group starts again, in the same placement group.
"""

import asyncio
import importlib
import logging
import os
from typing import Any

import ray

from disagg.cluster.process import prepare_process, tune_process
from disagg.cluster.ray.placement_groups import placement_of
from disagg.cluster.ray.visible_gpus import visible_gpus
from disagg.cluster.spec import WorkerSpec
from disagg.common.errors import DisaggError, one_line
from disagg.common.logs import log_to_stderr

log = logging.getLogger(__name__)


def rank_actors(spec: WorkerSpec) -> list[Any]:
    return [
        ray.remote(RankActor).options(**placement_of(spec, rank)).remote(spec, rank)
        for rank in range(1, spec.ranks)
    ]


async def start_ranks(actors: list[Any], store_address: str) -> list[str]:
    """Starts the ranks after rank 0, and returns their addresses."""

    async def start(rank: int, actor: Any) -> str:
        try:
            return await actor.start.remote(store_address)
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), DisaggError):
                raise cause from None
            raise DisaggError(f"rank {rank} failed to start: {one_line(error)}") from None

    return await asyncio.gather(*(start(rank, actor) for rank, actor in enumerate(actors, 1)))


class RankActor:
    async def __init__(self, spec: WorkerSpec, rank: int) -> None:  # type: ignore[misc]
        log_to_stderr(f"{spec.id}.{rank}", spec.config)
        self._spec, self._rank = spec, rank

    async def start(self, store_address: str) -> str:
        """Loads the rank, and returns its address."""
        spec, host = self._spec, ray.util.get_node_ip_address()
        prepare_process({**spec.environment, **visible_gpus()})
        await asyncio.to_thread(importlib.import_module, "disagg.worker.worker_rank")
        from disagg.distributed.process_group import Rendezvous
        from disagg.worker.rank import load_rank
        from disagg.worker.worker_rank import WorkerRank

        rendezvous = Rendezvous(self._rank, spec.ranks, host, store_address)
        folder = await asyncio.to_thread(spec.local_folder)
        arguments = spec.role, spec.config, folder, spec.credentials, rendezvous
        rank = await asyncio.to_thread(load_rank, *arguments, gpu_share=spec.share.gpus)
        tune_process()
        self._worker_rank = WorkerRank(rank, spec.credentials, spec.share.cpu_threads)
        self._worker_rank.ended.add_done_callback(_exit)
        return await self._worker_rank.listen(host)


def _exit(ended: asyncio.Future[Exception | None]) -> None:
    if error := ended.result():
        log.error("the step loop stopped: %s", one_line(error))
    os._exit(1)
