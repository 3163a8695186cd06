"""What each rank of a worker asks of the cluster."""

import math
from typing import NamedTuple

from disagg.config import ROLES, ServeConfig
from disagg.errors import ConfigError

MOST_CPU_THREADS = 16


class Share(NamedTuple):
    gpus: float
    cpu_threads: int


def share_of(config: ServeConfig, gpus: int, cores: int) -> Share:
    """Ranks get a GPU each while there are enough, and equal parts of one otherwise. An
    autoscaled role counts at its largest."""
    counts = [
        (config.most_workers(role) or config.workers(role)) * config.ranks(role) for role in ROLES
    ]
    if config.device == "cuda" and not gpus:
        raise ConfigError("--device cuda: Ray finds no GPU")
    if config.device == "cpu" or not gpus:
        # A lone request keeps one role busy at a time, so the roles share the same cores.
        threads = cores // max(counts)
        return Share(0, max(1, min(threads, MOST_CPU_THREADS)))
    tenants = math.ceil(sum(counts) / gpus)
    return Share(math.floor(1e4 / tenants) / 1e4, 1)  # Ray counts in ten-thousandths


def capacity(share: Share, gpus: int) -> float:
    """How many ranks fit."""
    return gpus * math.floor(1 / share.gpus) if share.gpus else math.inf
