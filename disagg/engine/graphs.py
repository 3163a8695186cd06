"""Decode steps as CUDA graphs: one for each of a few batch sizes, all in one memory pool."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg_kernels.batch import Batch, FixedBatch, Span

# Token numbers and their batch -> hidden states
Forward = Callable[[Tensor, Batch], Tensor]


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: FixedBatch
    hidden: Tensor  # valid until any graph is replayed again


def batch_sizes(most: int) -> list[int]:
    """Powers of two, then 8 apart, then further: padding costs little beside the weights."""
    sizes = [1]
    while sizes[-1] < most:
        size = sizes[-1]
        sizes.append(min(most, size + min(size, max(8, size // 128 * 16))))
    return sizes


class DecodeGraphs:
    """For up to `most` requests of one token each, whose contexts fit `pages` pages."""

    @torch.inference_mode()
    def __init__(
        self, forward: Forward, most: int, pages: int, page_size: int, device: torch.device
    ) -> None:
        table = torch.zeros(most, pages, dtype=torch.int32, device=device)
        pool, self._captured = torch.cuda.graph_pool_handle(), list[_Captured]()
        for size in reversed(batch_sizes(most)):  # the smaller ones reuse the largest's memory
            inputs, graph = FixedBatch(table[:size], page_size), torch.cuda.CUDAGraph()
            forward(inputs.tokens, inputs.batch)  # compiles; every row is padding
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                hidden = forward(inputs.tokens, inputs.batch)
            self._captured.insert(0, _Captured(graph, inputs, hidden))

    def replay(self, tokens: np.ndarray, spans: Sequence[Span]) -> Tensor:
        graph, inputs, hidden = next(c for c in self._captured if len(c.hidden) >= len(spans))
        inputs.fill(tokens, spans)
        graph.replay()
        return hidden[: len(spans)]
