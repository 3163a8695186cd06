"""A worker's predicted times: its kernels, its collectives and its host, stage by stage."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from disagg.engine.runner import prompt_graphs
from disagg.engine.startup.memory_plan import MemoryPlan
from disagg.models.fields import Fields
from disagg.planner import kernels, steps
from disagg.planner.hardware import Cluster, Collective
from disagg.planner.kernels import HOST_SECONDS, PROMPT_SECONDS, Kernel
from disagg.planner.shapes import layers_of
from disagg.planner.steps import Step

CONTEXTS = 64  # a prompt of more chunks than this is timed at so many context lengths


class Prefill(NamedTuple):
    """Seconds for one prompt."""

    first_token: float  # on an idle worker
    beside_decodes: float  # a step that samples cannot run ahead, so stages take turns
    at_full_load: float  # between first tokens, on a prefill worker that always has more to do


class Timing:
    """`nodes` has the node of each of the worker's ranks."""

    def __init__(
        self, config: Fields, plan: MemoryPlan, cluster: Cluster, nodes: Sequence[str], eager: bool
    ) -> None:
        self._plan, self._cluster, self._nodes, self._eager = plan, cluster, nodes, eager
        self._layers = [layers_of(stage) for stage in plan.stages]
        self.blank = Step(config, plan.layout, plan.dtype.itemsize, 0, 0, 0)

    def step_seconds(self, requests: int, context: int) -> float:
        """A decode step of so many requests, spread over the groups. The stages take turns."""
        batch = -(-requests // self._plan.layout.data)
        step = self.blank._replace(tokens=batch, context=context, sampled=batch, decoding=True)
        groups = self._plan.layout.data  # the experts compute the padding of an idle one too
        return sum(self._stage_seconds(step._replace(busy_groups=groups)))

    def prefill(self, tokens: int, cached: int = 0) -> Prefill:
        """Of a prompt of `tokens`, the first `cached` of which need no work."""
        groups, alone = self._plan.layout.data, self._chunk_seconds(tokens, cached, 1)
        in_turn = sum(map(sum, alone))
        if groups > 1:  # they must launch the same step at once, so no stage runs ahead
            together = sum(map(sum, self._chunk_seconds(tokens, cached, groups)))
            return Prefill(PROMPT_SECONDS + in_turn, in_turn, together / groups)
        ends = [PROMPT_SECONDS] * len(self._layers)
        for chunk in alone:
            for stage, seconds in enumerate(chunk):
                ends[stage] = max(ends[max(stage - 1, 0)], ends[stage]) + seconds
        return Prefill(ends[-1], in_turn, max(map(sum, zip(*alone, strict=True))))

    def work(self, step: Step, stage: int) -> Iterator[tuple[int, Kernel | Collective]]:
        """What a rank of this stage runs, and how many times."""
        layers, run = self._layers[stage], self._plan.stages[stage].layers
        has_head, final = stage == len(self._layers) - 1, next(reversed(layers))
        parts: list[tuple[int, Iterable[Kernel | Collective]]] = [
            (1, steps.end_collectives(step, run)),
            (has_head, kernels.head_kernels(step)),
        ]
        for layer, count in layers.items():
            parts.append((count, kernels.attention_kernels(step, layer)))
            parts.append((count, steps.attention_collectives(step, layer)))
            last = has_head and layer == final
            for times, own in ((count - last, step), (last, step.for_the_last_mlp())):
                if own.tokens:
                    parts.append((times, kernels.mlp_kernels(own, layer)))
                    parts.append((times, steps.mlp_collectives(own, layer)))
        return ((times, each) for times, part in parts if times for each in part)

    def _chunk_seconds(self, tokens: int, cached: int, busy_groups: int) -> list[list[float]]:
        """[chunk, stage]"""
        size, seconds = self._plan.chunk_size, []
        grain, timed = size * -((cached - tokens) // (size * CONTEXTS)), cache(self._stage_seconds)
        for done in range(cached, tokens, size):
            context = done - (done - cached) % grain + (grain - size) // 2
            count, ends = min(size, tokens - done), done + size >= tokens
            step = self.blank._replace(tokens=count, context=context, sampled=int(ends))
            seconds.append(timed(step._replace(busy_groups=busy_groups)))
        return seconds

    def _stage_seconds(self, step: Step) -> list[float]:
        """A stage takes as long as its GPU or, outside a CUDA graph, its host."""
        seconds, piecewise = [], step.piecewise and not self._eager
        for stage in range(len(self._layers)):
            device, launches = 0.0, 0
            for times, each in self.work(step, stage):
                if isinstance(each, Kernel):
                    device += times * each.seconds(self._cluster.gpu)
                    launches += 0 if piecewise and each.piecewise else times * each.launches
                else:
                    device += times * self._cluster.seconds(each, self._peers(each, stage))
                    launches += 0 if piecewise else times
            in_a_graph = (step.decoding or self._has_prompt_graph(step)) and not self._eager
            seconds.append(device if in_a_graph else max(device, launches * HOST_SECONDS))
        return seconds

    def _has_prompt_graph(self, step: Step) -> bool:
        """As in prompt_graphs.py."""
        short = not step.context and step.tokens <= prompt_graphs.MOST_TOKENS
        dense = all(x.attention == "gqa" and not x.experts for x in self._layers[0])
        return short and dense and step.layout.data == step.layout.pipeline == 1

    def _peers(self, collective: Collective, stage: int) -> Sequence[str]:
        """The nodes of the ranks that take part with the stage's first."""
        layout, nodes = self._plan.layout, self._nodes
        first = (layout.pipeline - 1 - stage) * layout.tensor
        if collective.axis == "tensor":
            return nodes[first : first + layout.tensor]
        if collective.axis == "data":
            return nodes[first :: layout.group_ranks]
        if collective.kind == "send":
            return nodes[first], nodes[first - layout.tensor]
        return nodes[: layout.group_ranks : layout.tensor]
