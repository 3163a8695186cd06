"""Quantized GEMMs in plain PyTorch, on dequantized weights."""

import torch.nn.functional as F
from torch import Tensor

from disagg_kernels.moe import Limit
from disagg_kernels.moe.reference import mixture, swiglu
from disagg_kernels.quantized.matrix import Quantized


def quantized_linear(x: Tensor, matrix: Quantized, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, matrix.dequantized(x.dtype), bias)


def quantized_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Quantized,
    down: Quantized,
    limit: Limit,
    addend: Tensor | None,
) -> Tensor:
    def mlp(expert: int, rows: Tensor) -> Tensor:
        activations = swiglu(quantized_linear(rows, gate_up.expert(expert)), limit)
        return quantized_linear(activations, down.expert(expert))

    return mixture(x, experts, weights, mlp, addend)
