"""Quantized GEMMs in plain PyTorch, on dequantized weights."""

import torch.nn.functional as F
from torch import Tensor

from disagg_kernels.moe import Limit
from disagg_kernels.moe.reference import mixture, swiglu
from disagg_kernels.quantized.matrix import Quantized


def quantised_linear(x: Tensor, matrix: Quantized, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, matrix.dequantized(x.dtype), bias)


def quantised_mlp(x: Tensor, gate_up: Quantized, down: Quantized, limit: Limit) -> Tensor:
    return quantised_linear(swiglu(quantised_linear(x, gate_up), limit), down)


def quantised_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Quantized,
    down: Quantized,
    limit: Limit,
    addend: Tensor | None,
) -> Tensor:
    def mlp(expert: int, rows: Tensor) -> Tensor:
        return quantised_mlp(rows, gate_up.expert(expert), down.expert(expert), limit)

    return mixture(x, experts, weights, mlp, addend)
