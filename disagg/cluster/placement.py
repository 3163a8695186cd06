"""Resource allocation: the GPU fraction and CPU threads of each rank."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from disagg.common.errors import ConfigError
from disagg.common.settings import ROLES, ServeConfig

MOST_CPU_THREADS = 16


class Share(NamedTuple):
    """The resources of one rank."""

    gpus: float
    cpu_threads: int


def share_of(config: ServeConfig, gpus: int, cores: int) -> Share:
    """A GPU for each rank, or equal parts if there are too few for the largest autoscaled fleet."""
    counts = [
        (config.most_workers(role) or config.workers(role)) * config.ranks(role) for role in ROLES
    ]
    if config.device == "cuda" and not gpus:
        raise ConfigError("--device cuda: Ray finds no GPU")
    if config.device == "cpu" or not gpus:
        # A lone request keeps one role busy at a time, so the roles share the same cores.
        threads = cores // max(counts)
        return Share(0, max(1, min(threads, MOST_CPU_THREADS)))
    return _part_of_a_gpu(sum(counts) / gpus)


def share_in_pools(
    config: ServeConfig, nodes: Sequence[Mapping[str, float]], threads_per_core: int
) -> Share:
    """A rank's resources with node pools: what the most crowded node can give. A node's `prefill`
    and `decode` Ray resources count the ranks that divide it."""
    pooled = [(node, sum(node.get(role, 0) for role in ROLES)) for node in nodes]
    pooled = [(node, ranks) for node, ranks in pooled if ranks]
    gpus = [int(node.get("GPU", 0)) for node, _ in pooled]
    if config.device == "cpu" or (config.device == "auto" and not any(gpus)):
        threads = min(node.get("CPU", 1) // threads_per_core // ranks for node, ranks in pooled)
        return Share(0, max(1, min(int(threads), MOST_CPU_THREADS)))
    if not all(gpus):
        raise ConfigError(
            f"--device {config.device}: Ray finds no GPU on {gpus.count(0)} of the pools' "
            f"{len(gpus)} nodes"
        )
    return _part_of_a_gpu(max(ranks / node["GPU"] for node, ranks in pooled))


def _part_of_a_gpu(ranks_a_gpu: float) -> Share:
    return Share(math.floor(1e4 / math.ceil(ranks_a_gpu)) / 1e4, 1)  # Ray counts ten-thousandths


def capacity(share: Share, gpus: int) -> float:
    """How many ranks fit."""
    return gpus * math.floor(1 / share.gpus) if share.gpus else math.inf
