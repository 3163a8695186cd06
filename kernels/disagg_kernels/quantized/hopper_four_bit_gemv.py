"""Launches the GEMVs of hopper_four_bit_gemv.cuh: a MoE of a few tokens in two launches."""

from functools import cache

import torch
from torch import Tensor

from disagg_kernels.cuda_program import CudaProgram, addresses, aligned, struct
from disagg_kernels.gemv.hopper import RING
from disagg_kernels.moe import Limit
from disagg_kernels.moe.hopper_activation import SOURCE, activation
from disagg_kernels.operation import require
from disagg_kernels.quantized.hopper_four_bit import DEPTH, DEQUANTIZE, ENCODINGS
from disagg_kernels.quantized.matrix import Quantized

STAGES, STEP_BYTES, GATED_WARPS = 4, 1408, 4
FEW_ROWS = 1024  # so few cannot keep memory busy, unless their blocks have twice the warps

Arguments = struct(
    pointers="x codes scales row_scales experts weights addend out",
    ints="rows steps active",
    floats="gate_limit up_limit",
)


def mixture(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Quantized,
    down: Quantized,
    limit: Limit,
    addend: Tensor | None,
) -> Tensor:
    require(aligned(x), "every row must start on 16 bytes")
    require(experts.dtype == torch.int32, "experts must be int32")
    require(weights.dtype == torch.float32, "the experts' weights must be fp32")
    activations = x.new_empty(experts.numel(), down.shape[2])
    _product(x, gate_up, experts, weights, activations, limit, None)
    return _product(activations, down, experts, weights, torch.empty_like(x), None, addend)


def _product(
    x: Tensor,
    matrix: Quantized,
    experts: Tensor,
    weights: Tensor,
    out: Tensor,
    limit: Limit,
    addend: Tensor | None,
) -> Tensor:
    """It is gated if the matrix has twice the rows that `out` has columns."""
    (_, rows, columns), active = matrix.shape, experts.shape[1]
    gated, (kinds, limits) = rows > out.shape[1], activation(limit)
    tensors = x, matrix.values, matrix.scales, matrix.row_scales, experts, weights, addend, out
    steps = columns // DEPTH
    arguments = Arguments(*addresses(*tensors), rows, steps, active, *limits)
    if gated:
        warps = 2 * GATED_WARPS if rows <= FEW_ROWS else GATED_WARPS
        each = -(-steps // warps)
    else:
        warps, each = active, steps
    program = _program(matrix.encoding, gated, warps, min(STAGES, each), kinds)
    if len(out):
        program.launch(x.device, (4 * len(out), rows // 64, 1), arguments)
    return out


@cache
def _program(
    encoding: str, gated: bool, warps: int, stages: int, kinds: tuple[tuple[str, int], ...]
) -> CudaProgram:
    constants = dict(FORMAT=ENCODINGS.index(encoding), GATED=gated, STAGES=stages)
    sources = SOURCE, DEQUANTIZE, RING, "quantized/hopper_four_bit_gemv.cuh"
    return CudaProgram(
        "four_bit_gemv", sources, 32 * warps, warps * stages * STEP_BYTES,
        (*constants.items(), *kinds),
    )  # fmt: skip
