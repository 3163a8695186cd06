"""The layouts that one worker could have on a cluster, each with its memory plan and its times."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from disagg.cluster.packing import pack
from disagg.cluster.placement import place
from disagg.common.errors import ConfigError
from disagg.common.layout import Layout
from disagg.common.settings import Role, ServeConfig
from disagg.engine.startup.memory_plan import MemoryPlan, outline_rank
from disagg.models import unimplemented
from disagg.models.footprint import held_bytes
from disagg.models.loader import read_family
from disagg.models.model import Model
from disagg.planner.hardware import Cluster
from disagg.planner.timing import Prefill, Timing

MOST_RANKS = 64


class Workload(NamedTuple):
    """Equal requests, in tokens."""

    prompt: int
    reply: int
    cached: int = 0  # of the prompt, in the prefix cache of every worker that it meets


class Worker(NamedTuple):
    plan: MemoryPlan
    timing: Timing
    workload: Workload
    prefill: Prefill

    @property
    def layout(self) -> Layout:
        return self.plan.layout

    @property
    def cache_tokens(self) -> int:
        return self.plan.cache_tokens * self.layout.data

    @property
    def requests(self) -> int:
        """How many it runs at once."""
        fitting = max(1, self.plan.cache_tokens // (self.workload.prompt + self.workload.reply))
        return min(fitting, self.plan.slots) * self.layout.data

    @property
    def moved_bytes(self) -> int:
        """Of one request's KV transfer, which skips the pages that the decode worker has."""
        whole = self.plan.stages[0].cache.whole
        return self.plan.moved_bytes - self.workload.cached // whole.page_size * whole.page_bytes

    @property
    def kv_bandwidth(self) -> float:
        """Bytes a second that must leave it, as a prefill worker at full load."""
        return self.moved_bytes / self.prefill.at_full_load

    def step_seconds(self, requests: int) -> float:
        return self.timing.step_seconds(requests, self.workload.prompt + self.workload.reply // 2)


class Planner:
    """Sizes and times workers of one model. It ignores the layouts that `config` has."""

    def __init__(
        self, document: Mapping[str, Any], config: ServeConfig, cluster: Cluster, workload: Workload
    ) -> None:
        self.config, self.cluster, self.workload = config, cluster, workload
        self._document, self._fields = document, read_family(document)[1]
        self._outlines: dict[tuple[Layout, int | None], Model] = {}

    def memory_plan(self, layout: Layout, role: Role, memory_bytes: int | None) -> MemoryPlan:
        config, model = self._outline(layout, role)
        return MemoryPlan(self._document, config, self.workload.prompt, layout, memory_bytes, model)

    def worker(self, plan: MemoryPlan, nodes: list[str]) -> Worker:
        """With its ranks on these nodes."""
        timing = Timing(self._fields, plan, self.cluster, nodes, self.config.enforce_eager)
        prefill = timing.prefill(self.workload.prompt, self.workload.cached)
        return Worker(plan, timing, self.workload, prefill)

    def workers(self, role: Role) -> list[Worker]:
        """Those that fit, up to a node or to four times the smallest."""
        cluster, nodes, found = self.cluster, self.cluster.nodes(), list[Worker]()
        weights = held_bytes(self._outline(Layout(), role)[1])
        for layout in self._layouts():
            if found and layout.ranks > max(cluster.gpus_per_node, 4 * found[0].layout.ranks):
                break
            if layout.ranks * cluster.gpu.memory_bytes < weights:
                continue
            with suppress(ConfigError):  # its sizes do not divide the model's, or the nodes
                plan = self.memory_plan(layout, role, cluster.gpu.memory_bytes)
                if not plan.obstacle:
                    demands = place(self.fleet(0, layout, 1, layout), nodes).demands
                    ranks = pack(demands, nodes, {"": "decode"})[""]
                    found.append(self.worker(plan, [rank.node for rank in ranks]))
        return found

    def fleet(self, prefill: int, first: Layout, decode: int, second: Layout) -> ServeConfig:
        """The settings of so many workers of each layout."""
        counts: dict[str, Any] = dict(prefill=prefill, decode=decode)
        fixed = replace(self.config, max_prefill=None, max_decode=None, **counts)
        return fixed.with_layouts(first, second)

    def _layouts(self) -> Iterator[Layout]:
        """Smallest first. Data-parallel groups are tried only with whole experts: with none they
        are just more workers, and shards of experts would be too narrow."""
        gpus, has_experts = self.cluster.gpus, bool(self._fields.get("n_routed_experts"))
        for ranks in range(1, min(gpus, MOST_RANKS) + 1):
            if gpus % ranks and ranks.bit_count() > 1:
                continue
            sizes = [n for n in range(1, ranks + 1) if ranks % n == 0]
            for pipeline, tensor in product(sizes, reversed(sizes)):
                data, left = divmod(ranks, pipeline * tensor)
                if left or tensor.bit_count() > 1:
                    continue
                if data == 1:
                    yield Layout(tensor, 1, pipeline)
                if has_experts and data * tensor > 1:
                    yield Layout(tensor, data, pipeline, expert=True)

    def _outline(self, layout: Layout, role: Role) -> tuple[ServeConfig, Model]:
        config = self.config if role == "decode" else replace(self.config, host_cache_gib=None)
        if (key := (layout._replace(pipeline=1), config.host_cache_gib)) not in self._outlines:
            unimplemented.log.disabled = bool(self._outlines)  # the first has warned of config.json
            try:
                self._outlines[key] = outline_rank(self._document, config, layout)
            finally:
                unimplemented.log.disabled = False
        return config, self._outlines[key]
