"""Launches the fp8 product of hopper_fp8_multiply.cuh."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from disagg_kernels.cuda_program import CudaProgram, TensorMap, addresses, struct, tensor_map
from disagg_kernels.moe import Limit, hopper_activation
from disagg_kernels.moe.hopper_sort import LAYOUT, ROW_MULTIPLE, SortedPairs
from disagg_kernels.operation import require
from disagg_kernels.quantized.matrix import Quantized
from disagg_kernels.rounding import Rounded
from disagg_kernels.triton_common import multiprocessors

DEPTH = 128  # the columns of a pipeline stage, and of a block of scales

Arguments = struct(
    maps="x_map weights_map out_map",
    pointers="x x_scales weight_scales bias out out_scales sources bands counters",
    ints="tokens rows steps scale_rows scale_stride out_stride",
    floats="gate_limit up_limit",
)


class Tiling(NamedTuple):
    tokens: int
    rows: int
    stages: int
    cluster: int
    nanoseconds: int  # of a stage, roughly, on an H100


LARGE = Tiling(128, 256, 4, 1, 830)
DENSE_TILINGS = (
    Tiling(128, 256, 4, 2, 780),
    LARGE,
    Tiling(128, 128, 5, 2, 430),
    Tiling(128, 96, 6, 1, 410),
    Tiling(64, 96, 8, 1, 320),
)


def multiplies(matrix: Quantized, gated: bool = False) -> bool:
    """Whether the kernel takes this format and shape."""
    (rows, columns), (high, wide) = matrix.shape[-2:], matrix.block
    scales_fit = _has_row_scales(matrix) or (high % 64 == 0 and wide == DEPTH)
    shape_fits = columns % DEPTH == 0 and rows % (2 * DEPTH if gated else 8) == 0
    return not matrix.four_bit and scales_fit and shape_fits


def product(
    x: Rounded,
    matrix: Quantized,
    bias: Tensor | None = None,
    pairs: SortedPairs | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    """bf16 [T, rows]."""
    out = x.values.new_empty(len(x), matrix.shape[-2], dtype=torch.bfloat16)
    _launch(x, matrix, bias, pairs, out, None, None, tiling)
    return out


def gated_product(
    x: Rounded,
    matrix: Quantized,
    limit: Limit,
    pairs: SortedPairs | None = None,
    tiling: Tiling | None = None,
) -> Rounded:
    """swiglu of the product in e4m3, with a scale for each 128 columns. With `pairs`, it has their
    rows, and x has the tokens."""
    out = Rounded.empty(pairs.sources if pairs else x.values, matrix.shape[-2] // 2, DEPTH)
    _launch(x, matrix, None, pairs, out.values, out.scales, limit, tiling)
    return out


def _launch(
    x: Rounded,
    matrix: Quantized,
    bias: Tensor | None,
    pairs: SortedPairs | None,
    out: Tensor,
    out_scales: Tensor | None,
    limit: Limit,
    tiling: Tiling | None,
) -> None:
    values, scales, (rows, columns), device = x.values, x.scales, matrix.shape[-2:], out.device
    gated, row_scales = out_scales is not None, _has_row_scales(matrix)
    require(scales.stride(0) == 1, "each block's scales must lie together")
    blocks = multiprocessors(device)
    kinds, limits = hopper_activation.activation(limit)
    block_scales = scales.shape[1] > 1 or not row_scales
    traits = bool(pairs), gated, block_scales, row_scales, kinds
    if not tiling:
        tiling = (
            LARGE
            if pairs
            else _fastest(len(values), rows, _loaded_tilings(device, *traits), blocks)
        )
    box_rows = tiling.rows // (4 if gated else tiling.cluster)
    if not pairs:
        blocks = min(blocks // tiling.cluster, _tiles(tiling, len(values), rows)) * tiling.cluster
    arguments = Arguments(
        tensor_map(values, 64), tensor_map(matrix.values.flatten(0, -2), box_rows),
        TensorMap() if gated else tensor_map(out, ROW_MULTIPLE),
        *addresses(values, scales, matrix.scales, bias, out, out_scales),
        *addresses(*(pairs[1:] if pairs else [None] * 3)),
        len(values), rows, columns // DEPTH, matrix.block[0], scales.stride(1),
        out_scales.stride(1) if out_scales is not None else 0, *limits,
    )  # fmt: skip
    _program(tiling, *traits).launch(device, (blocks, 1, 1), arguments)


def _has_row_scales(matrix: Quantized) -> bool:
    return matrix.block[0] == 1 and matrix.scales.shape[-1] == 1


def _tiles(tiling: Tiling, tokens: int, rows: int) -> int:
    return -(-tokens // (tiling.tokens * tiling.cluster)) * -(-rows // tiling.rows)


def _fastest(tokens: int, rows: int, tilings: list[Tiling], blocks: int) -> Tiling:
    """Every tiling gives the same bits, so a token's result does not depend on the choice."""

    def time(tiling: Tiling) -> int:
        return -(-_tiles(tiling, tokens, rows) // (blocks // tiling.cluster)) * tiling.nanoseconds

    return min(tilings, key=time)


@cache
def _loaded_tilings(device: torch.device, grouped: bool, gated: bool, *traits: Any) -> list[Tiling]:
    """The tilings of a dense product, all compiled at once so that no later batch waits for one."""
    tilings = [tiling for tiling in DENSE_TILINGS if tiling.rows == 2 * DEPTH or not gated]
    for tiling in tilings:
        _program(tiling, grouped, gated, *traits).load(device)
    return tilings


@cache
def _program(
    tiling: Tiling,
    grouped: bool,
    gated: bool,
    block_scales: bool,
    row_scales: bool,
    kinds: tuple[tuple[str, int], ...],
) -> CudaProgram:
    parts = (f"quantized/hopper_{part}.cuh" for part in ("tiles", "fp8_load", "fp8_multiply"))
    halves = (
        1 if tiling.tokens == 128 >= tiling.rows else 2
    )  # a wide product reads less shared memory
    constants = dict(
        SLICES=tiling.tokens // 64, ROWS=tiling.rows // halves, HALVES=halves, STAGES=tiling.stages,
        CLUSTER=tiling.cluster, GROUPED=grouped, GATED=gated, BLOCK_SCALES=block_scales,
        ROW_SCALES=row_scales,
    )  # fmt: skip
    sources = hopper_activation.SOURCE, *parts
    return CudaProgram(
        "multiply_fp8", sources, 384, 227 << 10, (*constants.items(), *kinds, *LAYOUT)
    )
