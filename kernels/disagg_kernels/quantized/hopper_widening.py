"""Launches the product of hopper_widening.cuh: fp8 weights, and a few tokens that stay in bf16."""

import torch
from torch import Tensor

from disagg_kernels.cuda_program import CudaProgram, addresses, aligned, struct, tensor_map
from disagg_kernels.moe.triton_experts import combine
from disagg_kernels.operation import require
from disagg_kernels.quantized.hopper_fp8 import DEPTH
from disagg_kernels.quantized.matrix import Quantized
from disagg_kernels.rounding import FEW_TOKENS
from disagg_kernels.triton_common import multiprocessors

ROWS, STAGES, LEAST_STEPS = 64, 3, 4  # of a block
BLOCKS = 3  # that fit a multiprocessor

Arguments = struct(
    maps="x_map weights_map",
    pointers="scales bias out",
    ints="tokens rows steps span block_rows blocks_across",
)
_PROGRAM = CudaProgram(
    "multiply_widened", ("quantized/hopper_widening.cuh",), 2 * ROWS,
    STAGES * (ROWS + 2 * FEW_TOKENS) * DEPTH + 128,
    (("TOKENS", FEW_TOKENS), ("ROWS", ROWS), ("STAGES", STAGES)),
)  # fmt: skip


def product(x: Tensor, matrix: Quantized, bias: Tensor | None = None) -> Tensor:
    """A matrix of few rows has its columns split too, whatever the number of tokens."""
    require(aligned(x, matrix.values), "every row must start on 16 bytes")
    (rows, columns), tokens = matrix.shape, len(x)
    steps, tiles = columns // DEPTH, -(-rows // ROWS)
    wanted = max(1, min(BLOCKS * multiprocessors(x.device) // tiles, steps // LEAST_STEPS))
    splits = -(-steps // (span := -(-steps // wanted)))
    out = x.new_empty(tokens * splits, rows, dtype=torch.float32 if splits > 1 else x.dtype)
    arguments = Arguments(
        tensor_map(x, FEW_TOKENS), tensor_map(matrix.values, ROWS),
        *addresses(matrix.scales, bias, out),
        tokens, rows, steps, span, matrix.block[0], matrix.scales.shape[-1],
    )  # fmt: skip
    _PROGRAM.launch(x.device, (tiles, splits, 1), arguments)
    return combine(out, splits, None, x.dtype) if splits > 1 else out
