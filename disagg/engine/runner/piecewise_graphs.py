"""Piecewise CUDA graphs, for short prompts and mixed steps, which the host could not launch as fast
as the GPU runs them.

Attention depends on each request's length, and runs eagerly. What lies between two layers'
attention depends only on the number of tokens, and is a graph for each of a few numbers. A
pipeline stage's last layer is left to the model, which sends its output on, or runs its MLP only
for the rows that are sampled.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from disagg.engine.runner.capture import Capture, borrowed
from disagg.kv_cache.pools import CachePools
from disagg.models.layers import token_split
from disagg.models.model import Model
from disagg.models.step import Attend, Step
from disagg_kernels.batch import Batch
from disagg_kernels.rounding import plain

# Beyond these, a step's kernels take longer than their launches.
SIZES = 16, 32, 64, 96, *range(128, 512, 64), *range(512, 1024, 128), *range(1024, 2049, 256)


class _Attention(NamedTuple):
    """An eager call between two graphs. Its tensors are padded to the graphs' size."""

    attend: Attend
    inputs: Sequence[Tensor]
    out: Tensor

    def run(self, step: Step, tokens: int) -> None:
        out, *inputs = (x[:tokens] if x.shape[0] > tokens else x for x in (self.out, *self.inputs))
        step.graph_input = out
        if (result := plain(self.attend(step, *inputs))) is not out:
            out.copy_(result)
        step.graph_input = None


class _Captured(NamedTuple):
    graphs: list[torch.cuda.CUDAGraph]
    between: list[_Attention]
    carried: list[Tensor]


def most_tokens(tensor_parallel: int) -> int:
    """Of a step that these graphs run. Tensor-parallel ranks divide a longer prefill's rows."""
    return token_split.LEAST_TOKENS - 1 if tensor_parallel > 1 else SIZES[-1]


def sizes_for(model: Model, largest_step: int) -> list[int]:
    """The numbers of tokens to capture."""
    most = min(largest_step, most_tokens(model.ranks.size))
    return list(SIZES[: bisect_left(SIZES, most) + 1]) if len(model.blocks) > 1 else []


class PiecewiseGraphs:
    """Runs all but the last layer of a rank's model."""

    @torch.inference_mode()
    def __init__(self, model: Model, cache: CachePools, sizes: Sequence[int]) -> None:
        self._model, self._cache, self._sizes = model, cache, sizes
        # Token ids, positions and cache rows. Rows of padding are all alike, so they share experts.
        self._padding = torch.tensor([[0], [0], [-1]], dtype=torch.int32, device=model.device)
        self._inputs = self._padding.repeat(1, sizes[-1])
        self._received = [tensor.zero_() for tensor in model.incoming(sizes[-1])]
        self._most = min(sizes[-1], most_tokens(model.ranks.size))
        pool = torch.cuda.graph_pool_handle()  # the smaller sizes reuse the largest's memory
        self._captured = [self._capture(size, pool) for size in reversed(sizes)][::-1]

    def fits(self, step: Step) -> bool:
        return _rows(step) <= self._most

    def run(
        self, ids: Tensor, step: Step, after_layers: Callable[[int], None] | None
    ) -> list[Tensor]:
        """The residual before the last layer, padded, and valid until the next run."""
        tokens, inputs = len(ids), self._inputs
        inputs.copy_(self._padding)
        for row, given in enumerate((ids, step.batch.positions, step.batch.cache_rows)):
            inputs[row, :tokens] = given
        pipeline = self._model.ranks.pipeline
        for padded, tensor in zip(self._received, self._model.incoming(tokens), strict=True):
            pipeline.receive(tensor, pipeline.rank - 1)
            padded.zero_()[tuple(map(slice, tensor.shape))] = tensor
        graphs, between, carried = self._captured[bisect_left(self._sizes, _rows(step))]
        for layer, graph, attention in zip(self._model.layers, graphs, between, strict=False):
            graph.replay()
            attention.run(step, tokens)
            if after_layers:
                after_layers(layer + 1)
        graphs[-1].replay()
        return carried

    def _forward(
        self, size: int, cut: Callable[[Attend, Sequence[Tensor], Tensor], None]
    ) -> list[Tensor]:
        ids, positions, cache_rows = self._inputs[:, :size]  # each starts on 16 bytes
        step = self._model.begin(Batch(positions, cache_rows, None, None), self._cache)
        step.cut = cut
        return self._model.before_last_layer(ids, step, self._received)

    def _capture(self, size: int, pool: "torch.cuda._POOL_HANDLE") -> _Captured:
        between: list[_Attention] = []

        def cut(attend: Attend, inputs: Sequence[Tensor], out: Tensor) -> None:
            with capture.paused():
                between.append(_Attention(attend, list(map(borrowed, inputs)), borrowed(out)))

        self._forward(size, lambda *_: None)  # compiles
        with Capture(pool) as capture:
            carried = self._forward(size, cut)
        return _Captured(capture.graphs, between, list(map(borrowed, carried)))


def _rows(step: Step) -> int:
    """The busiest data-parallel group's tokens. All replay that size, to share the experts."""
    return len(step.batch.positions) + step.rows.spare
