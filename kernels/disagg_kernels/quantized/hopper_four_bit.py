"""Launches the grouped product of hopper_four_bit.cuh, and lays out its weights."""

from functools import cache
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from disagg_kernels.cuda_program import CudaProgram, addresses, struct
from disagg_kernels.moe import Limit, hopper_activation
from disagg_kernels.moe.hopper_sort import LAYOUT, SortedPairs
from disagg_kernels.quantized.matrix import Quantized
from disagg_kernels.triton_common import multiprocessors

DEPTH, CHUNK = 128, 64  # the columns of a pipeline stage, and of a thread's 16 bytes of codes
_GROUPS = {"mxfp4": 32, "nvfp4": 16, "int4": 32}
DEQUANTIZE, ENCODINGS = "quantized/hopper_dequantize.cuh", tuple(_GROUPS)  # in its Encoding's order
# Where a code's bits go in a half of a word, lowest first, for each of the word's four pairs.
_E2M1_BITS = (6, 7, 8, 15), (3, 4, 5, 13), (0, 1, 2, 9), (10, 11, 12, 14)
_INT4_BITS = (0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15)
_ARRANGED_AT_ONCE = 1 << 26  # bytes

Arguments = struct(
    pointers="x codes scales row_scales out sources bands counters",
    ints="rows steps",
    floats="gate_limit up_limit",
)


class Tiling(NamedTuple):
    tokens: int
    warpgroups: int
    blocks: int
    loaders: int
    stages: int
    resident: int


# By the most pairs that an expert has on average. Each spans a factor of two or more, so that a
# warm-up on powers of two compiles all that it can meet.
TILINGS = {
    1: Tiling(16, 1, 1, 32, 6, 4),
    24: Tiling(32, 2, 2, 32, 3, 2),
    inf: Tiling(256, 2, 1, 128, 3, 1),
}


def tiling_for(pairs: int, experts: int) -> Tiling:
    """All give the same bits. With few pairs, small tiles are needed to fill the GPU."""
    return next(tiling for most, tiling in TILINGS.items() if pairs <= most * experts)


def multiplies(matrix: Quantized) -> bool:
    """Whether the kernel takes this format and shape."""
    (rows, columns), group = matrix.shape[-2:], _GROUPS.get(matrix.encoding)
    if group is None or (matrix.encoding == "int4" and matrix.scales.dtype != torch.bfloat16):
        return False
    return rows % 256 == columns % DEPTH == matrix.block[1] % group == 0 and matrix.block[0] == 1


def arrange(matrix: Quantized) -> Quantized:
    """Orders codes and scales by block of 64 rows, chunk of columns, and thread."""
    (count, rows, columns), group = matrix.shape, _GROUPS[matrix.encoding]
    scales = matrix.scales.view(torch.uint8) if matrix.scales.itemsize == 1 else matrix.scales
    if matrix.block[1] > group:
        scales = scales.repeat_interleave(matrix.block[1] // group, 2)[..., : columns // group]
    # Half of the matrix, pair of blocks, warp and g / 2, block, g % 2, chunk; see `store`.
    axes = -1, 2, rows // 128, 16, 2, 2, columns // CHUNK
    scales = scales.reshape(*axes, CHUNK // group).permute(0, 2, 4, 6, 3, 5, 7, 1)
    values = torch.empty_like(matrix.values)
    if not values.is_meta:
        tables = _spreading(_INT4_BITS if matrix.encoding == "int4" else _E2M1_BITS, values.device)
        step = max(1, _ARRANGED_AT_ONCE // values[0].numel())
        for source, target in zip(matrix.values.split(step), values.split(step), strict=True):
            # Then part of 16 columns, its left or right, and lane % 4.
            pairs = source.view(*axes, 4, 2, 4).permute(8, 1, 0, 2, 4, 6, 3, 5, 9, 7).reshape(4, -1)
            words = target.view(torch.int32).view(-1).zero_()
            for table, codes in zip(tables, pairs, strict=True):
                words |= table[codes.int()]
    scales = scales.reshape(count, rows, -1).contiguous().view(matrix.scales.dtype)
    return matrix._replace(values=values, scales=scales, block=(1, group))


def product(
    x: Tensor,
    matrix: Quantized,
    pairs: SortedPairs,
    tiling: Tiling,
    gated: bool = False,
    limit: Limit = None,
) -> Tensor:
    """A row for each row of `pairs`. If `gated`, x has the tokens and the result is swiglu of the
    product; else x has the pairs' rows too."""
    _, rows, columns = matrix.shape
    out = x.new_empty(len(pairs.sources), rows // 2 if gated else rows)
    kinds, limits = hopper_activation.activation(limit)
    arguments = Arguments(
        *addresses(x, matrix.values, matrix.scales, matrix.row_scales, out, *pairs[1:]),
        rows, columns // DEPTH, *limits,
    )  # fmt: skip
    grid = multiprocessors(x.device) * tiling.resident, 1, 1
    _program(tiling, matrix.encoding, gated, kinds).launch(x.device, grid, arguments)
    return out


def _spreading(places: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    """[4, 256] int32: the bits that a byte of two codes sets in a word, as each of its pairs."""
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    targets = torch.tensor([[*low, *(16 + place for place in low)] for low in places])
    return (bits << targets[:, None]).sum(2).to(device, torch.int32)


@cache
def _program(
    tiling: Tiling, encoding: str, gated: bool, kinds: tuple[tuple[str, int], ...]
) -> CudaProgram:
    constants = dict(
        FORMAT=ENCODINGS.index(encoding), WARPGROUPS=tiling.warpgroups, BLOCKS=tiling.blocks,
        TOKENS=tiling.tokens, STAGES=tiling.stages, RESIDENT=tiling.resident, GATED=gated,
    )  # fmt: skip
    sources = (
        hopper_activation.SOURCE,
        "quantized/hopper_tiles.cuh",
        DEQUANTIZE,
        "quantized/hopper_four_bit.cuh",
    )
    threads, shared_kib = 128 * tiling.warpgroups + tiling.loaders, 228 // tiling.resident - 1
    return CudaProgram(
        "multiply_four_bit",
        sources,
        threads,
        shared_kib << 10,
        (*constants.items(), *kinds, *LAYOUT),
    )
