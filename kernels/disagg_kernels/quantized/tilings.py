"""Tile shapes of the Triton quantized GEMMs.

A row of a table is one compiled kernel for each matrix, and
spans a factor of two or more, so that a warm-up on powers of two meets every row.
"""

from functools import cache
from math import inf
from typing import NamedTuple

import torch

from disagg_kernels.quantized.matrix import Quantized
from disagg_kernels.targets import target_of


class Tiling(NamedTuple):
    tokens: int
    rows: int
    columns: int
    warps: int
    stages: int
    rounds: bool = False  # the inputs to e4m3, for the fp8 tensor cores
    programs: int = 1  # a linear with fewer tiles of rows than this also splits its columns
    # Only wgmma's left operand may come from registers, and it has 64 rows or more.
    weights_left: bool = False

    @property
    def constants(self) -> tuple[int, int, int, bool]:
        return self.tokens, self.rows, self.columns, self.weights_left


Table = dict[str, dict[float, Tiling]]

# For an H100: by what a scale covers, then by the most tokens.
LINEAR: Table = {
    "rows": {
        16: Tiling(16, 64, 256, 4, 4, programs=264),
        64: Tiling(64, 64, 128, 4, 3, programs=264, weights_left=True),
        256: Tiling(64, 64, 256, 4, 3, rounds=True, programs=128),
        1024: Tiling(128, 128, 128, 8, 3, rounds=True),
        inf: Tiling(128, 256, 128, 8, 3, rounds=True),
    },
    "blocks": {
        16: Tiling(16, 64, 128, 4, 5, programs=264),
        64: Tiling(64, 64, 128, 4, 3, programs=264, weights_left=True),
        256: Tiling(64, 64, 128, 4, 4, rounds=True, programs=128),
        inf: Tiling(128, 128, 128, 8, 3, rounds=True),
    },
    "groups": {
        16: Tiling(16, 64, 256, 4, 3, programs=264, weights_left=True),
        256: Tiling(64, 64, 128, 4, 3, programs=264, weights_left=True),
        inf: Tiling(256, 128, 64, 8, 3, weights_left=True),
    },
}
# By what a scale covers, then by the most (token, choice) pairs that an expert has on average.
EXPERTS: Table = {
    "rows": {
        8: Tiling(16, 64, 256, 4, 3),
        16: Tiling(32, 128, 128, 4, 3),
        48: Tiling(64, 128, 128, 4, 4, rounds=True),
        inf: Tiling(128, 256, 128, 8, 3, rounds=True),
    },
    "blocks": {
        8: Tiling(16, 64, 128, 4, 5),
        16: Tiling(32, 64, 128, 4, 4, weights_left=True),
        128: Tiling(64, 128, 128, 4, 4, rounds=True),
        inf: Tiling(128, 128, 128, 8, 3, rounds=True),
    },
    "groups": {
        8: Tiling(16, 64, 256, 4, 3, weights_left=True),
        16: Tiling(32, 64, 128, 4, 4, weights_left=True),
        96: Tiling(64, 64, 128, 4, 3, weights_left=True),
        inf: Tiling(256, 128, 64, 8, 3, weights_left=True),
    },
}
_FP32 = Tiling(16, 64, 32, 4, 1)


@cache
def tables_for(device: torch.device) -> tuple[Table, Table]:
    """The device's tiling tables.

    Of linears, and of experts. Those of other GPUs fit 64 KiB of shared memory, and are not
    tuned.
    """
    target = target_of(device)
    if target.large_tiles:
        return LINEAR, EXPERTS
    few, widened = Tiling(16, 64, 128, 4, 2, programs=264), Tiling(64, 64, 64, 4, 2)
    many = Tiling(128, 128, 128, 8, 2, rounds=True) if target.multiplies_fp8 else widened
    linear, experts = {64: few, inf: many}, {16: few, inf: many}
    return (
        {"rows": linear, "blocks": linear, "groups": linear | {inf: widened}},
        {"rows": experts, "blocks": experts, "groups": experts | {inf: widened}},
    )


def choose(table: Table, matrix: Quantized, tokens: float, dtype: torch.dtype) -> Tiling:
    if dtype == torch.float32:
        return _FP32
    return next(tiling for most, tiling in table[scale_span(matrix)].items() if tokens <= most)


def scale_span(matrix: Quantized) -> str:
    """What one scale covers: rows, blocks or groups.

    Scales of rows apply once, at the end; those of blocks, to each step's product; and those of
    narrower groups, to the weights themselves.
    """
    if matrix.four_bit:
        return "groups"
    if matrix.scales.shape[-1] == 1:
        return "rows"
    return "blocks" if matrix.block[1] >= 128 else "groups"
