"""Bin packing of workers' ranks onto nodes and GPUs, counted in Ray's resources."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from disagg.common.settings import Role

Resources = Mapping[str, float]  # Ray's: GPU, CPU, memory, and a node pool's prefill or decode
Nodes = Mapping[str, Resources]  # by node id
GPU_PARTS = 10_000  # Ray counts in ten-thousandths


class Share(NamedTuple):
    """The GPU fraction and CPU threads of one rank."""

    gpus: float
    cpu_threads: int


class Demand(NamedTuple):
    """What each worker of a role asks Ray for."""

    ranks: int
    bundle: int  # so many consecutive ranks are on one node
    share: Share
    others: Resources  # of each rank, besides its GPU

    @property
    def bundles(self) -> int:
        return self.ranks // self.bundle


class Location(NamedTuple):
    """Where a rank runs. Ray may number a node's GPUs differently."""

    node: str
    gpu: int | None


def pack(
    demands: Mapping[Role, Demand],
    nodes: Nodes,
    workers: Mapping[str, Role],
    running: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, list[Location]]:
    """Locates each rank of the `workers` that fit, largest first. Those that are `running` stay on
    the nodes of their bundles. Nodes are filled one by one, which keeps whole ones free for workers
    of several ranks; a fleet with none of those is spread out."""
    free = {name: _Free(name, resources) for name, resources in nodes.items()}
    running = running or {}
    spread = all(d.ranks == 1 or not (d.share.gpus or d.others) for d in demands.values())
    located = {}
    for worker in sorted(workers, key=lambda w: (w not in running, -demands[workers[w]].bundle)):
        demand, chosen = demands[workers[worker]], running.get(worker)
        if chosen is None:
            chosen = _choose_nodes(demand, free.values(), spread)
        if chosen:
            there = [free[name] for name in chosen if name in free]
            located[worker] = [node.take(demand) for node in there for _ in range(demand.bundle)]
    return located


def room(demand: Demand, resources: Resources) -> float:
    """How many such ranks an empty node takes."""
    return _Free("", resources).room(demand)


class _Free:
    """What is left of one node."""

    def __init__(self, name: str, resources: Resources) -> None:
        self.name, self.ranks, self._others = name, 0, Counter(resources)
        self._gpus = [GPU_PARTS] * int(resources.get("GPU", 0))

    def room(self, demand: Demand) -> float:
        limits = [self._others[name] // amount for name, amount in demand.others.items()]
        if parts := round(demand.share.gpus * GPU_PARTS):
            limits.append(sum(left // parts for left in self._gpus))
        return min(limits, default=math.inf)

    def take(self, demand: Demand) -> Location:
        """Takes a rank's resources. Like Ray, it fills one GPU before the next."""
        self.ranks += 1
        self._others.subtract(demand.others)
        parts = round(demand.share.gpus * GPU_PARTS)
        fitting = [gpu for gpu, left in enumerate(self._gpus) if 0 < parts <= left]
        gpu = min(fitting, key=self._gpus.__getitem__, default=None)
        if gpu is not None:
            self._gpus[gpu] -= parts
        return Location(self.name, gpu)


def _choose_nodes(demand: Demand, nodes: Iterable[_Free], spread: bool) -> list[str]:
    """The node of each of a worker's bundles, as few as possible; none if it does not fit."""
    nodes = sorted(nodes, key=lambda n: (n.ranks if spread else n.room(demand), n.ranks))
    takes = {n.name: int(min(n.room(demand), demand.ranks)) // demand.bundle for n in nodes}
    chosen = [name for name in sorted(takes, key=lambda n: -takes[n]) for _ in range(takes[name])]
    return chosen[: demand.bundles] if len(chosen) >= demand.bundles else []
