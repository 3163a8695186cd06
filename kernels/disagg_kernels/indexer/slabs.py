"""Cuts a step's queries so that their scores fit a bounded scratch."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from disagg_kernels.batch import Sequences

SCRATCH_SCORES = 1 << 27  # 512 MiB
ROW_MULTIPLE = 512
SHORT_SPAN = 16


class Slab(NamedTuple):
    tokens: range
    scores: Tensor  # [tokens, width] fp32; row 0 is the first token's
    # The tokens that may need scores. With `shared`, each run lies in one sequence, so its tokens
    # may share tiles of keys. Short spans go one token at a time, all in one run.
    runs: list[range]
    shared: bool


def slabs(sequences: Sequences, per_page: int, pool: int, keep: int) -> Iterator[Slab]:
    tokens, table = len(sequences.owners), sequences.page_table
    width = -(-table.shape[1] * per_page // ROW_MULTIPLE) * ROW_MULTIPLE
    height = min(tokens, max(1, SCRATCH_SCORES // width))
    scores = table.new_empty(height, width, dtype=torch.float32)
    shared, runs = max(sequences.lengths) > SHORT_SPAN, [slice(0, tokens)]
    if shared:
        runs = [
            run
            for n, run in sequences.spans()
            if (sequences.cached[n] + sequences.lengths[n]) // pool > keep
        ]
    for first in range(0, tokens, height):
        end = min(first + height, tokens)
        inside = (range(max(run.start, first), min(run.stop, end)) for run in runs)
        yield Slab(range(first, end), scores, [run for run in inside if run], shared)
