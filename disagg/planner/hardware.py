"""The GPUs that the planner knows, and its model of the links between them."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from disagg.cluster.packing import Nodes
from disagg.engine.startup.memory_plan import H100_BYTES


class Gpu(NamedTuple):
    """A data sheet. Only an H100's kernels are measured; another's are scaled by these figures."""

    name: str
    memory_bytes: int  # that a process can use
    bandwidth: float  # of that memory, in bytes a second
    flops: float  # dense bf16
    link: float  # bytes a second that it can send to its node's other GPUs


H100 = Gpu("H100", H100_BYTES, 3.35e12, 989e12, 450e9)
GPUS = {
    gpu.name: gpu
    for gpu in (
        H100,
        Gpu("H200", 139 << 30, 4.8e12, 989e12, 450e9),
        Gpu("B200", 178 << 30, 8e12, 2250e12, 900e9),
        Gpu("MI300X", 191 << 30, 5.3e12, 1307e12, 448e9),
    )
}

# Assumptions: no collective has been timed between GPUs.
LINK_EFFICIENCY = 0.75
NODE_LATENCY, NETWORK_LATENCY = 10e-6, 30e-6  # of one collective

Kind = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "gather", "broadcast", "send"
]


class Collective(NamedTuple):
    kind: Kind
    axis: Literal["tensor", "data", "pipeline"]
    nbytes: int  # of the larger of a rank's input and its output


class Cluster(NamedTuple):
    gpu: Gpu
    gpus: int
    gpus_per_node: int = 8
    network_gbit: float = 400  # of each GPU

    def nodes(self) -> Nodes:
        """As placement takes them. Their host memory is not known, and so is no limit."""
        firsts = range(0, self.gpus, self.gpus_per_node)
        counts = (min(self.gpus_per_node, self.gpus - first) for first in firsts)
        return {str(n): {"GPU": count, "memory": 1 << 60} for n, count in enumerate(counts)}

    def seconds(self, collective: Collective, nodes: Sequence[str]) -> float:
        """The time of a collective between ranks on these nodes, one for each."""
        kind, _, nbytes = collective
        ranks, together = len(nodes), min(Counter(nodes).values())
        link, network = (LINK_EFFICIENCY * x for x in (self.gpu.link, self.network_gbit * 1e9 / 8))
        whole = kind in ("broadcast", "send")
        sent = nbytes if whole else nbytes * (ranks - 1) / ranks * (1 + (kind == "all_reduce"))
        if together == ranks:
            return NODE_LATENCY + sent / link
        if kind in ("all_to_all", "gather"):
            crossing = nbytes * (ranks - together) / ranks
        else:  # rings leave a node through the adapters of all their ranks there
            crossing = sent if whole else sent / together
        return NETWORK_LATENCY + max(sent / link, crossing / network)
