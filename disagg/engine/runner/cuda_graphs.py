"""CUDA graphs of decode steps: one for each of a few batch sizes, in one memory pool."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from disagg.engine.runner.capture import Capture, borrowed
from disagg.engine.runner.inputs import Inputs
from disagg.engine.runner.outputs import ForwardOutput
from disagg_kernels.batch import Batch
from disagg_kernels.fixed_batch import FixedBatch, FixedPageTable


class Captured(NamedTuple):
    inputs: FixedBatch
    graph: torch.cuda.CUDAGraph
    output: ForwardOutput  # padded, and valid until the pool's next replay


def batch_sizes(most: int) -> list[int]:
    """The batch sizes to capture: powers of two, then 8 apart, then further."""
    sizes = [1]
    while sizes[-1] < most:
        size = sizes[-1]
        sizes.append(min(most, size + min(size, max(8, size // 128 * 16))))
    return sizes


class DecodeGraphs:
    """Captures `step`, which takes token numbers and their batch, for up to `most` requests of
    `length` tokens that fit `page_table`.

    Its proposer is a graph of its own. That is launched with no wait, but behind the copy of the
    tokens, so the host schedules the next step while it runs.
    """

    @torch.inference_mode()
    def __init__(
        self,
        step: Callable[[Tensor, Batch], ForwardOutput],
        page_table: FixedPageTable,
        page_size: int,
        pool: "torch.cuda._POOL_HANDLE",
        most: int,
        length: int = 1,
    ) -> None:
        self._sizes, kept = batch_sizes(min(most, page_table.slots)), int(length == 1)
        self._captured = {
            size: _capture(step, FixedBatch(page_table, size, page_size, length, kept), pool)
            for size in reversed(self._sizes)  # the smaller ones reuse the largest's memory
        }

    def fits(self, step: Inputs) -> bool:
        return len(step.decodes.slots) + step.padding <= self._sizes[-1]

    def fill(self, step: Inputs) -> Captured:
        """Gives the step to the smallest graph that fits it."""
        decodes = step.decodes
        size = self._sizes[bisect_left(self._sizes, len(decodes.slots) + step.padding)]
        captured = self._captured[size]
        captured.inputs.fill(step.numbers, decodes.slots, decodes.cached, decodes.pages)
        return captured


def _capture(
    step: Callable[[Tensor, Batch], ForwardOutput],
    inputs: FixedBatch,
    pool: "torch.cuda._POOL_HANDLE",
) -> Captured:
    inputs.gather_pages()
    if speculation := step(inputs.tokens, inputs.batch).speculation:  # compiles; all is padding
        speculation.propose()
    with Capture(pool) as capture:
        inputs.gather_pages()
        logits, _, speculation, samples, _ = step(inputs.tokens, inputs.batch)
    if speculation:
        with capture:
            speculation.propose()
        speculation = speculation._replace(propose=capture.graphs[1].replay)
    # Or each size would keep the large ones to itself.
    logits = None if logits is None else borrowed(logits)
    samples = samples and samples._replace(table=borrowed(samples.table))
    return Captured(inputs, capture.graphs[0], ForwardOutput(logits, (), speculation, samples))
