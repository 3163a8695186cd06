"""GEMVs in plain PyTorch, on dequantized weights."""

import torch
from torch import Tensor

from disagg_kernels.gemv import Matrix
from disagg_kernels.moe import Limit
from disagg_kernels.moe.reference import mixture, swiglu
from disagg_kernels.quantized.matrix import Quantized


def gemv(x: Tensor, matrix: Matrix, bias: Tensor | None = None, fp32: bool = False) -> Tensor:
    weight = matrix.dequantized(x.dtype) if isinstance(matrix, Quantized) else matrix
    out = torch.einsum("t...c,...rc->t...r", x, weight)
    out = out if bias is None else out + bias
    return out.float() if fp32 else out


def gemv_mlp(x: Tensor, gate_up: Matrix, down: Matrix, limit: Limit) -> Tensor:
    return gemv(swiglu(gemv(x, gate_up), limit), down)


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
    def mlp(expert: int, rows: Tensor) -> Tensor:
        return gemv_mlp(rows, _one(gate_up, expert), _one(down, expert), limit)

    if shared:
        addend = gemv_mlp(x, *shared, limit).float() + (0 if addend is None else addend)
    return mixture(x, experts, weights, mlp, addend)


def _one(stack: Matrix, expert: int) -> Matrix:
    return stack.expert(expert) if isinstance(stack, Quantized) else stack[expert]
