"""Ray placement of a worker's ranks. Several ranks share a placement group with its name."""

import contextlib
import logging
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from disagg.cluster.spec import WorkerSpec


def placement_of(spec: WorkerSpec, rank: int) -> dict[str, Any]:
    """The Ray options of a rank's actor."""
    place: dict[str, float] = {spec.role: 1} if spec.config.pools else {}
    options = {"num_cpus": 0, "num_gpus": spec.share.gpus, "resources": place}
    if spec.ranks == 1:
        return options | {"scheduling_strategy": "SPREAD"}
    logging.getLogger("ray.actor").addFilter(_is_not_detached_warning)
    if (group := _find_group(spec.id)) is None:
        bundle = {"GPU": spec.share.gpus} if spec.share.gpus else {"CPU": 0.001}  # none is empty
        bundles = [bundle | place] * spec.ranks
        group = ray.util.placement_group(bundles, "PACK", name=spec.id, lifetime="detached")
    return options | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, rank)}


def _is_not_detached_warning(record: logging.LogRecord) -> bool:
    """Filters Ray's warning that removing the group ends a detached actor, which is intended."""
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
