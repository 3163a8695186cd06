"""The Ray side of a worker with several ranks.

Rank 0 is the worker's named actor. It owns the others, so Ray ends them with it, and it exits when
it loses one. Either way the whole group starts again, in the same placement group.
"""

import asyncio
import contextlib
import importlib
import logging
import os
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from disagg.cluster.process import prepare_process, tune_process
from disagg.cluster.spec import WorkerSpec
from disagg.errors import DisaggError
from disagg.logs import log_to_stderr

log = logging.getLogger(__name__)


def placement_of(spec: WorkerSpec, rank: int) -> dict[str, Any]:
    """Options for that rank's actor."""
    place: dict[str, float] = {spec.role: 1} if spec.config.pools else {}
    options = {"num_cpus": 0, "num_gpus": spec.share.gpus, "resources": place}
    if spec.ranks == 1:
        return options | {"scheduling_strategy": "SPREAD"}
    logging.getLogger("ray.actor").addFilter(_is_news)
    if (group := _find_group(spec.id)) is None:
        bundle = {"GPU": spec.share.gpus} if spec.share.gpus else {"CPU": 0.001}  # none is empty
        bundles = [bundle | place] * spec.ranks
        group = ray.util.placement_group(bundles, "PACK", name=spec.id, lifetime="detached")
    return options | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, rank)}


def _is_news(record: logging.LogRecord) -> bool:
    """Ray warns that removing the placement group would end a detached actor, as it should."""
    return not record.getMessage().startswith("Scheduling a restartable detached actor")


def remove_group(worker: str) -> None:
    if group := _find_group(worker):
        ray.util.remove_placement_group(group)


def nodes_of_group(worker: str) -> set[str]:
    group = _find_group(worker)
    return set(
        ray.util.placement_group_table(group)["bundles_to_node_id"].values() if group else ()
    )


def _find_group(worker: str) -> PlacementGroup | None:
    with contextlib.suppress(ValueError):
        return ray.util.get_placement_group(worker)
    return None


def follower_actors(spec: WorkerSpec) -> list[Any]:
    return [
        ray.remote(FollowerActor).options(**placement_of(spec, rank)).remote(spec, rank)
        for rank in range(1, spec.ranks)
    ]


async def start_followers(actors: list[Any], meeting: str) -> list[str]:
    """Their addresses."""

    async def start(rank: int, actor: Any) -> str:
        try:
            address, error = await actor.start.remote(meeting)
        except ray.exceptions.RayError as death:
            error = f"rank {rank} failed to start: {' '.join(str(death).split())}"
        if error:
            raise DisaggError(error)
        return address

    return await asyncio.gather(*(start(rank, actor) for rank, actor in enumerate(actors, 1)))


class FollowerActor:
    async def __init__(self, spec: WorkerSpec, rank: int) -> None:  # type: ignore[misc]
        log_to_stderr(f"{spec.id}.{rank}", spec.config)
        self._spec, self._rank = spec, rank

    async def start(self, meeting: str) -> tuple[str, str]:
        """Its address, or why it has none."""
        try:
            return await self._start(meeting), ""
        except DisaggError as error:
            return "", str(error)

    async def _start(self, meeting: str) -> str:
        spec, host = self._spec, ray.util.get_node_ip_address()
        prepare_process()
        await asyncio.to_thread(importlib.import_module, "disagg.worker.follower")
        from disagg.engine.group import Seat
        from disagg.worker.follower import Follower
        from disagg.worker.rank import load_rank

        seat = Seat(self._rank, spec.ranks, host, meeting)
        folder = await asyncio.to_thread(spec.local_folder)
        arguments = spec.role, spec.config, folder, spec.keys, spec.share.gpus, None, seat
        rank = await asyncio.to_thread(load_rank, *arguments)
        tune_process()
        self._follower = Follower(rank, spec.keys, spec.share.cpu_threads)
        self._follower.ended.add_done_callback(_exit)
        return await self._follower.listen(host)


def _exit(ended: asyncio.Future[Exception | None]) -> None:
    if error := ended.result():
        log.error("the steps stopped: %s", " ".join(str(error).split()))
    os._exit(1)
