"""Piecewise CUDA graphs, for short prompts and mixed steps, which the host could not launch as fast
as the GPU runs them.

Attention depends on each request's length, and runs eagerly. What lies between two layers'
attention depends only on the number of tokens, and is a graph for each of a few numbers. The last
layer is left to the model, which runs its MLP only for the rows that are sampled.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from disagg.engine.runner.capture import Capture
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
        inputs = [x[:tokens] for x in self.inputs]
        if step.commits is not None and step.batch.decode:  # they read these after later graphs
            inputs = [x.clone() for x in inputs]
        self.out[:tokens] = plain(self.attend(step, *inputs))


class _Captured(NamedTuple):
    graphs: list[torch.cuda.CUDAGraph]
    between: list[_Attention]
    carried: list[Tensor]


def sizes_for(model: Model, most_tokens: int) -> list[int]:
    """The numbers of tokens to capture. A pipeline's stages and data-parallel groups exchange rows
    that they do not pad alike, and tensor-parallel ranks divide a long prefill's rows."""
    ranks = model.ranks
    if ranks.pipeline.size > 1 or ranks.data.size > 1 or model.layer_count < 2:
        return []
    most = min(most_tokens, token_split.LEAST_TOKENS - 1) if ranks.size > 1 else most_tokens
    return list(SIZES[: bisect_left(SIZES, most) + 1])


class PiecewiseGraphs:
    """Runs all but the model's last layer."""

    @torch.inference_mode()
    def __init__(self, model: Model, cache: CachePools, sizes: Sequence[int]) -> None:
        self._model, self._cache, self._sizes = model, cache, sizes
        # Token ids, positions and cache rows. Rows of padding are all alike, so they share experts.
        self._padding = torch.tensor([[0], [0], [-1]], dtype=torch.int32, device=model.device)
        self._inputs = self._padding.repeat(1, sizes[-1])
        pool = torch.cuda.graph_pool_handle()  # the smaller sizes reuse the largest's memory
        self._captured = [self._capture(size, pool) for size in reversed(sizes)][::-1]

    def fits(self, step: Step) -> bool:
        whole = not isinstance(step.rows, token_split.SplitRows)
        return whole and len(step.batch.positions) <= self._sizes[-1]

    def run(
        self, ids: Tensor, step: Step, after_layers: Callable[[int], None] | None
    ) -> list[Tensor]:
        """The residual before the last layer, padded, and valid until the next run."""
        tokens, inputs = len(ids), self._inputs
        inputs.copy_(self._padding)
        for row, given in zip(
            inputs, (ids, step.batch.positions, step.batch.cache_rows), strict=True
        ):
            row[:tokens] = given
        graphs, between, carried = self._captured[bisect_left(self._sizes, tokens)]
        step.between_graphs = True
        for layer, attention in enumerate(between):
            graphs[layer].replay()
            attention.run(step, tokens)
            if after_layers:
                after_layers(layer + 1)
        graphs[-1].replay()
        step.between_graphs = False
        return carried

    def _forward(
        self, size: int, cut: Callable[[Attend, Sequence[Tensor], Tensor], None]
    ) -> list[Tensor]:
        ids, positions, cache_rows = self._inputs[:, :size]  # each starts on 16 bytes
        step = self._model.begin(Batch(positions, cache_rows, None, None), self._cache)
        step.cut = cut
        return self._model.before_last_layer(ids, step)

    def _capture(self, size: int, pool: "torch.cuda._POOL_HANDLE") -> _Captured:
        between: list[_Attention] = []

        def cut(attend: Attend, inputs: Sequence[Tensor], out: Tensor) -> None:
            with capture.paused():
                between.append(_Attention(attend, list(map(_borrowed, inputs)), _borrowed(out)))

        self._forward(size, lambda *_: None)  # compiles
        with Capture(pool) as capture:
            carried = self._forward(size, cut)
        return _Captured(capture.graphs, between, list(map(_borrowed, carried)))


def _borrowed(x: Tensor) -> Tensor:
    """A view that does not own its memory, so that later layers and other sizes can reuse it. The
    graphs' pool keeps that memory for as long as they live."""
    if not x.numel():
        return x.new_empty(x.shape)
    storage = x.untyped_storage()
    described = dict(data=(storage.data_ptr(), False), shape=(storage.nbytes(),), typestr="|u1")
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=described | {"version": 2}))
    return memory.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())
