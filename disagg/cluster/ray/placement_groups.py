"""Ray placement of a worker's ranks. Several ranks share a placement group with its name.

A bundle is a run of ranks that Ray must keep on one node. The node itself is only a preference, so
that Ray can still move a worker whose node has died.
"""

import contextlib
import logging
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from disagg.cluster.spec import WorkerSpec


def placement_of(spec: WorkerSpec, rank: int) -> dict[str, Any]:
    """The Ray options of a rank's actor."""
    resources = dict(spec.demand.others)
    strategy: Any = "SPREAD"
    if spec.ranks > 1:
        logging.getLogger("ray.actor").addFilter(_is_not_detached_warning)
        group = _find_group(spec.id) or _create_group(spec)
        strategy = PlacementGroupSchedulingStrategy(group, rank // spec.demand.bundle)
    elif spec.node:
        strategy = NodeAffinitySchedulingStrategy(spec.node, soft=True, _spill_on_unavailable=True)
    return dict(
        num_cpus=0,
        num_gpus=spec.share.gpus,
        memory=resources.pop("memory", None),
        resources=resources,
        scheduling_strategy=strategy,
    )


def _create_group(spec: WorkerSpec) -> PlacementGroup:
    demand, gpus = spec.demand, spec.share.gpus
    each = {**demand.others, **({"GPU": gpus} if gpus else {"CPU": 0.001})}  # none may be empty
    bundle = {name: amount * demand.bundle for name, amount in each.items()}
    strategy, node = ("STRICT_PACK", spec.node) if demand.bundles == 1 else ("PACK", None)
    return ray.util.placement_group(
        [bundle] * demand.bundles, strategy, spec.id, "detached", _soft_target_node_id=node
    )


def _is_not_detached_warning(record: logging.LogRecord) -> bool:
    """Filters Ray's warning that removing the group ends a detached actor, which is intended."""
    return not record.getMessage().startswith("Scheduling a restartable detached actor")


def remove_group(worker: str) -> None:
    if group := _find_group(worker):
        ray.util.remove_placement_group(group)


def nodes_of_group(worker: str) -> list[str]:
    """The node of each of the worker's bundles that has one."""
    group = _find_group(worker)
    placed = ray.util.placement_group_table(group)["bundles_to_node_id"] if group else {}
    return [node for _, node in sorted(placed.items()) if node]


def _find_group(worker: str) -> PlacementGroup | None:
    with contextlib.suppress(ValueError):
        return ray.util.get_placement_group(worker)
    return None
