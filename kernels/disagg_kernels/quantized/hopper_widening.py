"""Launches the product of hopper_widening.cuh: fp8 weights, and a few tokens that stay in bf16."""

from functools import cache

import torch
from torch import Tensor

from disagg_kernels.cuda_program import CudaProgram, addresses, aligned, struct, tensor_map
from disagg_kernels.moe import Limit, hopper_activation
from disagg_kernels.moe.hopper_sort import LAYOUT, SortedPairs
from disagg_kernels.moe.triton_experts import combine
from disagg_kernels.operation import require
from disagg_kernels.quantized.hopper_fp8 import DEPTH
from disagg_kernels.quantized.matrix import Quantized
from disagg_kernels.rounding import FEW_TOKENS
from disagg_kernels.triton_common import multiprocessors

ROWS, STAGES, LEAST_STEPS = 64, 3, 4  # of a block
GROUP_TOKENS = 32  # of a grouped product's tile
BLOCKS = 3  # of a dense product that fit a multiprocessor

Arguments = struct(
    maps="x_map weights_map",
    pointers="x scales bias out sources bands counters",
    ints="tokens outputs steps span block_rows blocks_down blocks_across",
    floats="gate_limit up_limit",
)


def product(x: Tensor, matrix: Quantized, bias: Tensor | None = None) -> Tensor:
    """A matrix of few rows has its columns split too, whatever the number of tokens."""
    (rows, columns), tokens = matrix.shape, len(x)
    steps, tiles = columns // DEPTH, -(-rows // ROWS)
    wanted = max(1, min(BLOCKS * multiprocessors(x.device) // tiles, steps // LEAST_STEPS))
    splits = -(-steps // (span := -(-steps // wanted)))
    out = x.new_empty(tokens * splits, rows, dtype=torch.float32 if splits > 1 else x.dtype)
    _launch(x, matrix, out, (tiles, splits), span, bias=bias)
    return combine(out, splits, None, x.dtype) if splits > 1 else out


def grouped_product(
    x: Tensor, matrix: Quantized, pairs: SortedPairs, gated: bool = False, limit: Limit = None
) -> Tensor:
    """As hopper_four_bit.product, for pairs that are sorted into tiles of GROUP_TOKENS."""
    _, rows, columns = matrix.shape
    out = x.new_empty(len(pairs.sources), rows >> gated)
    if len(out):
        grid = len(pairs.bands) * -(-rows // ROWS), 1
        _launch(x, matrix, out, grid, columns // DEPTH, pairs=pairs, limit=limit)
    return out


def _launch(
    x: Tensor,
    matrix: Quantized,
    out: Tensor,
    grid: tuple[int, int],
    span: int,
    bias: Tensor | None = None,
    pairs: SortedPairs | None = None,
    limit: Limit = None,
) -> None:
    """It is gated if the matrix has twice the rows that `out` has columns."""
    require(aligned(x, matrix.values), "every row must start on 16 bytes")
    gated, (kinds, limits) = out.shape[1] < matrix.shape[-2], hopper_activation.activation(limit)
    # Without the stages that narrow experts cannot fill, more of their blocks are resident.
    tokens, stages = (GROUP_TOKENS, min(STAGES, span)) if pairs else (FEW_TOKENS, STAGES)
    arguments = Arguments(
        tensor_map(x, tokens), tensor_map(matrix.values.flatten(0, -2), ROWS >> gated),
        *addresses(x, matrix.scales, bias, out, *(pairs[1:] if pairs else [None] * 3)),
        len(x), out.shape[1], x.shape[1] // DEPTH, span, matrix.block[0],
        *matrix.scales.shape[-2:], *limits,
    )  # fmt: skip
    _program(tokens, stages, bool(pairs), gated, kinds).launch(x.device, (*grid, 1), arguments)


@cache
def _program(
    tokens: int, stages: int, grouped: bool, gated: bool, kinds: tuple[tuple[str, int], ...]
) -> CudaProgram:
    constants = dict(TOKENS=tokens, STAGES=stages, GROUPED=grouped, GATED=gated)
    parts = (f"quantized/hopper_{part}.cuh" for part in ("tiles", "widening"))
    return CudaProgram(
        "multiply_widened", (hopper_activation.SOURCE, *parts), 128,
        stages * (ROWS + 2 * tokens) * DEPTH + 128, (*constants.items(), *kinds, *LAYOUT),
    )  # fmt: skip
