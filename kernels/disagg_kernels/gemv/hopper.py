"""Launches the GEMVs of hopper_gemv.cuh."""

from functools import cache

import torch
from torch import Tensor

from disagg_kernels.cuda_program import CudaProgram, addresses, aligned, struct
from disagg_kernels.gemv import Matrix
from disagg_kernels.moe import Limit
from disagg_kernels.moe.hopper_activation import SOURCE, activation
from disagg_kernels.operation import require
from disagg_kernels.quantized.matrix import Quantized

RING = "gemv/hopper_ring.cuh"
PIECE_BYTES, STAGES, PIECES_A_WARP = 128, 4, 4
BRIEF_BYTES = 4 << 20
FEW_BLOCKS = 64  # so few cannot keep memory busy, unless they have more warps

Arguments = struct(
    pointers="x addend values shared_values scales shared_scales experts weights out",
    int64s="x_stride x_head_stride matrix_stride scales_stride",
    ints="tokens rows pieces block_rows blocks_across block_shift active choices fp32 brief",
    floats="gate_limit up_limit",
)


def obstacle(dtype: torch.dtype, matrices: tuple[Matrix, ...]) -> str | None:
    if dtype != torch.bfloat16:
        return "it needs bfloat16"
    for matrix in matrices:
        if isinstance(matrix, Quantized):
            whole = matrix.scales.shape[-1] == 1
            fits = not matrix.four_bit and (whole or matrix.block[1] % PIECE_BYTES == 0)
        else:
            fits = matrix.dtype == dtype
        if not fits or matrix.shape[-1] * _tensors(matrix)[0].itemsize % PIECE_BYTES:
            return "it needs bfloat16 or fp8, whose rows and blocks are multiples of 128 bytes wide"
    return None


def gemv(x: Tensor, matrix: Matrix, bias: Tensor | None, fp32: bool) -> Tensor:
    out = x.new_empty(*x.shape[:-1], matrix.shape[-2], dtype=torch.float32 if fp32 else x.dtype)
    return _product(x, matrix, out, addend=bias)


def gemv_mlp(x: Tensor, gate_up: Matrix, down: Matrix, limit: Limit) -> Tensor:
    activations = _product(x, gate_up, x.new_empty(len(x), down.shape[1]), limit)
    return _product(activations, down, x.new_empty(x.shape))


def gemv_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    limit: Limit,
    shared: tuple[Matrix, Matrix] | None,
    addend: Tensor | None,
) -> Tensor:
    (first, second), routing = shared or (None, None), (experts, weights)
    activations = x.new_empty(len(x) * (experts.shape[1] + bool(shared)), down.shape[2])
    _product(x, gate_up, activations, limit, routing, first)
    return _product(activations, down, torch.empty_like(x), None, routing, second, addend)


def _product(
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    limit: Limit = None,
    routing: tuple[Tensor, Tensor] | None = None,
    shared: Matrix | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    """It is gated if the matrix has twice the rows that `out` has columns."""
    (values, scales), (shared_values, shared_scales) = _tensors(matrix), _tensors(shared)
    require(aligned(x, values), "every row must start on 16 bytes")
    rows, pieces = out.shape[-1], values.shape[-1] * values.itemsize // PIECE_BYTES
    gated, by_head = values.shape[-2] > rows, x.dim() == 3
    active = routing[0].shape[1] if routing else 0
    choices, tokens = active + (shared is not None), 1 if routing else len(x)
    grid = len(out) if routing else x.shape[1] if by_head else 1, -(-rows // (16 >> gated)), 1
    blocks = 1, 1, 0
    if isinstance(matrix, Quantized):
        across = matrix.scales.shape[-1]
        shift = (matrix.block[1] // PIECE_BYTES).bit_length() - 1 if across > 1 else 31
        blocks = matrix.block[0], across, shift
    kinds, limits = activation(limit)
    arguments = Arguments(
        *addresses(x, addend, values, shared_values, scales, shared_scales),
        *addresses(*(routing or (None, None)), out),
        x.stride(0), x.stride(1) * by_head, values.stride(0) * values.itemsize // 16,
        0 if scales is None else scales.stride(0),
        tokens, rows, pieces, *blocks, active, choices, out.dtype == torch.float32,
        not routing and values.nbytes <= BRIEF_BYTES, *limits,
    )  # fmt: skip
    if routing and not gated:
        warps, each = choices, pieces
    else:
        most = 16 if not routing and grid[0] * grid[1] < FEW_BLOCKS else 8
        warps = min(most, max(2, 1 << (pieces // PIECES_A_WARP).bit_length() >> 1))
        each = -(-pieces // warps)
    held = 1 if routing else 4 if tokens <= 4 else 8 if scales is not None else 16
    stages = min(STAGES - (held > 4), each)
    program = _program(scales is not None, gated, bool(routing), held, warps, stages, kinds)
    if len(out):
        program.launch(x.device, grid, arguments)
    return out


def _tensors(matrix: Matrix | None) -> tuple[Tensor, Tensor | None]:
    return matrix[:2] if isinstance(matrix, Quantized) else (matrix, None)  # type: ignore[return-value]


@cache
def _program(
    fp8: bool,
    gated: bool,
    routed: bool,
    tokens: int,
    warps: int,
    stages: int,
    kinds: tuple[tuple[str, int], ...],
) -> CudaProgram:
    constants = dict(FP8=fp8, GATED=gated, ROUTED=routed, TOKENS=tokens, STAGES=stages)
    piece_bytes = (17 + tokens * (1 + fp8)) * PIECE_BYTES
    return CudaProgram(
        "gemv", (SOURCE, RING, "gemv/hopper_gemv.cuh"), 32 * warps, warps * stages * piece_bytes,
        (*constants.items(), *kinds),
    )  # fmt: skip
