"""CUDA graphs with attention inside, for a short prompt that is alone in its step and has no
cached prefix.

A dense model's layer takes less time than the host needs to launch attention between piecewise
graphs. Such a prompt reads no KV cache, and padding at its end cannot change it, so here attention
too depends only on the graph's size.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.engine.plan import StepPlan
from disagg.engine.runner.capture import Capture, borrowed
from disagg.engine.runner.piecewise_graphs import most_tokens
from disagg.kv_cache.pools import CachePools
from disagg.models.layers.gqa import Gqa
from disagg.models.model import Model
from disagg_kernels.batch import Batch, Span, pack

MOST_TOKENS = 512  # beyond them, the host keeps up


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    carried: list[Tensor]
    batch: Batch  # which the graph reads


def serves(model: Model) -> bool:
    """Padding would enter recurrent state, and would have experts of its own to read."""
    alone = model.ranks.pipeline.size == model.ranks.data.size == 1
    return alone and all(isinstance(b.attention, Gqa) and not b.has_experts for b in model.blocks)


class PromptGraphs:
    """Runs all but the last layer, as piecewise graphs do."""

    @torch.inference_mode()
    def __init__(self, model: Model, cache: CachePools, sizes: Sequence[int]) -> None:
        self._model, self._cache = model, cache
        most = min(MOST_TOKENS, most_tokens(model.ranks.size))
        self._sizes = sizes = [size for size in sizes if size <= most]
        # Token ids and cache rows.
        self._padding = np.array([[0], [-1]], np.int32).repeat(sizes[-1], 1)
        self._inputs = torch.tensor(self._padding, device=model.device)
        pool = torch.cuda.graph_pool_handle()  # the smaller sizes reuse the largest's memory
        self._captured = [self._capture(size, pool) for size in reversed(sizes)][::-1]

    def fits(self, plan: StepPlan) -> bool:
        return len(plan) == 1 and not plan[0].cached and len(plan[0].tokens) <= self._sizes[-1]

    def run(self, plan: StepPlan) -> list[Tensor]:
        """The residual before the last layer, padded, and valid until the next run."""
        (work,), inputs, page = plan, self._padding.copy(), self._cache.layout.page_size
        count = len(work.tokens)
        pages, offsets = np.divmod(np.arange(count), page)
        inputs[:, :count] = work.tokens, np.array(work.pages)[pages] * page + offsets
        self._inputs.view(-1).copy_(pack([inputs], self._model.device)[0], non_blocking=True)
        graph, carried, _ = self._captured[bisect_left(self._sizes, count)]
        graph.replay()
        return carried

    def _capture(self, size: int, pool: "torch.cuda._POOL_HANDLE") -> _Captured:
        model, layout, (ids, cache_rows) = self._model, self._cache.layout, self._inputs[:, :size]
        prompt = Span(cached=0, length=size, pages=[0] * layout.pages_for(size), slot=0)
        batch = Batch.build([prompt], layout.page_size, model.device)
        batch = replace(batch, cache_rows=cache_rows)

        def forward() -> list[Tensor]:
            return model.before_last_layer(ids, model.begin(batch, self._cache), ())

        forward()  # compiles
        with Capture(pool) as capture:
            carried = forward()
        return _Captured(capture.graphs[0], list(map(borrowed, carried)), batch)
