"""fp8 experts with AITER's fused MoE. It rounds the inputs to e4m3 at every size of batch."""

import torch
from aiter import QuantType
from torch import Tensor

from disagg_kernels.moe import Limit
from disagg_kernels.moe import aiter as plain
from disagg_kernels.quantized.matrix import Quantized


def obstacle(dtype: torch.dtype, weights: tuple[Quantized, Quantized], limit: Limit) -> str | None:
    if dtype != torch.bfloat16 or _quant_type(*weights) is None:
        return "it needs bfloat16, and fp8 with a scale for each channel or each 128 x 128"
    return plain.obstacle(dtype, weights, limit)


def arrange(weights: Quantized) -> Quantized:
    return weights._replace(values=plain.arrange(weights.values))


def quantised_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Quantized,
    down: Quantized,
    limit: Limit,
    addend: Tensor | None,
) -> Tensor:
    return plain.mixture(
        x, experts, weights, gate_up.values, down.values, addend,
        quant_type=_quant_type(gate_up, down), w1_scale=gate_up.scales, w2_scale=down.scales,
    )  # fmt: skip


def _quant_type(*matrices: Quantized) -> "QuantType | None":
    if any(matrix.four_bit for matrix in matrices):
        return None
    if all(matrix.block == (128, 128) for matrix in matrices):
        return QuantType.per_128x128
    if all(matrix.block == (1, matrix.shape[-1]) for matrix in matrices):
        return QuantType.per_Token
    return None
