"""Decode steps as CUDA graphs: one for each of a few batch sizes, all in one memory pool."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from disagg_kernels.batch import Batch, FixedBatch, Span

Result = TypeVar("Result")


class _Captured(NamedTuple, Generic[Result]):
    inputs: FixedBatch
    graph: torch.cuda.CUDAGraph
    result: Result
    sequel: Callable[[], None]


def batch_sizes(most: int) -> list[int]:
    """Powers of two, then 8 apart, then further: padding costs little beside the weights."""
    sizes = [1]
    while sizes[-1] < most:
        size = sizes[-1]
        sizes.append(min(most, size + min(size, max(8, size // 128 * 16))))
    return sizes


class DecodeGraphs(Generic[Result]):
    """For requests of `length` tokens each, as many and as long as fit `page_table`. `forward`
    takes token numbers and their batch. A `sequel` is captured apart, to be replayed later."""

    @torch.inference_mode()
    def __init__(
        self,
        forward: Callable[[Tensor, Batch], Result],
        page_table: Tensor,
        page_size: int,
        length: int = 1,
        sequel: Callable[[Result], None] | None = None,
    ) -> None:
        pool, self._captured = torch.cuda.graph_pool_handle(), dict[int, _Captured[Result]]()
        self._sizes = batch_sizes(len(page_table))
        for size in reversed(self._sizes):  # the smaller ones reuse the largest's memory
            inputs = FixedBatch(page_table[:size], page_size, length)
            result = forward(inputs.tokens, inputs.batch)  # compiles; every row is padding
            if sequel:
                sequel(result)
            first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
            with torch.cuda.graph(first, pool, capture_error_mode="thread_local"):
                result = forward(inputs.tokens, inputs.batch)
            if sequel:
                with torch.cuda.graph(second, pool, capture_error_mode="thread_local"):
                    sequel(result)
            self._captured[size] = _Captured(inputs, first, result, second.replay)

    def replay(
        self, tokens: np.ndarray, spans: Sequence[Span]
    ) -> tuple[Result, Callable[[], None]]:
        """The result, with its padding, and the sequel. They are valid until the next replay."""
        size = next(size for size in self._sizes if size >= len(spans))
        inputs, graph, result, sequel = self._captured[size]
        inputs.fill(tokens, spans)
        graph.replay()
        return result, sequel
