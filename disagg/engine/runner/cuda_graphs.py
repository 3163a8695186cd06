"""CUDA graphs of decode steps: one for each of a few batch sizes, in one memory pool."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from disagg.engine.runner.capture import Capture
from disagg.engine.runner.inputs import Inputs
from disagg_kernels.batch import Batch
from disagg_kernels.fixed_batch import FixedBatch, FixedPageTable

Result = TypeVar("Result")


class _Captured(NamedTuple, Generic[Result]):
    inputs: FixedBatch
    graph: torch.cuda.CUDAGraph
    result: Result
    sequel: Callable[[], None]


def _nothing() -> None:
    pass


def batch_sizes(most: int) -> list[int]:
    """The batch sizes to capture: powers of two, then 8 apart, then further."""
    sizes = [1]
    while sizes[-1] < most:
        size = sizes[-1]
        sizes.append(min(most, size + min(size, max(8, size // 128 * 16))))
    return sizes


class DecodeGraphs(Generic[Result]):
    """Captures `forward`, which takes token numbers and their batch, for up to `most` requests of
    `length` tokens that fit `page_table`. A `sequel` is captured apart, to be replayed later."""

    @torch.inference_mode()
    def __init__(
        self,
        forward: Callable[[Tensor, Batch], Result],
        page_table: FixedPageTable,
        page_size: int,
        pool: "torch.cuda._POOL_HANDLE",
        most: int,
        length: int = 1,
        sequel: Callable[[Result], None] | None = None,
    ) -> None:
        self._captured: dict[int, _Captured[Result]] = {}
        self._sizes = batch_sizes(min(most, page_table.slots))
        for size in reversed(self._sizes):  # the smaller ones reuse the largest's memory
            inputs = FixedBatch(page_table, size, page_size, length, kept=int(length == 1))
            inputs.gather_pages()
            result = forward(inputs.tokens, inputs.batch)  # compiles; every row is padding
            if sequel:
                sequel(result)
            with Capture(pool) as capture:
                inputs.gather_pages()
                result = forward(inputs.tokens, inputs.batch)
            if sequel:
                with capture:
                    sequel(result)
            first, last = capture.graphs[0], capture.graphs[-1]
            self._captured[size] = _Captured(
                inputs, first, result, last.replay if sequel else _nothing
            )

    def fits(self, step: Inputs) -> bool:
        return len(step.decodes.slots) + step.padding <= self._sizes[-1]

    def replay(self, step: Inputs) -> tuple[Result, Callable[[], None]]:
        """Runs the graph. Returns its padded result and its sequel, valid until the next replay."""
        decodes = step.decodes
        size = self._sizes[bisect_left(self._sizes, len(decodes.slots) + step.padding)]
        inputs, graph, result, sequel = self._captured[size]
        inputs.fill(step.numbers, decodes.slots, decodes.cached, decodes.pages)
        graph.replay()
        return result, sequel
