"""Experts with AITER's fused MoE, whose weights are shuffled into tiles as they are loaded."""

from typing import Any

import torch
from aiter import ActivationType, QuantType
from aiter.fused_moe import fused_moe
from aiter.ops.shuffle import shuffle_weight
from torch import Tensor

from disagg_kernels.moe import Limit
from disagg_kernels.operation import require

TILE = 128


def obstacle(dtype: torch.dtype, weights: tuple[Any, Any], limit: Limit) -> str | None:
    if limit is not None:
        return "it would ignore this model's limits on the activation"
    if dtype.itemsize != 2 or any(side % TILE for side in weights[1].shape[1:]):
        return f"it needs a 16-bit dtype, and experts whose sides are multiples of {TILE}"
    return None


def arrange(weights: Tensor) -> Tensor:
    return shuffle_weight(weights, layout=(16, 16))


def moe_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    limit: Limit,
    addend: Tensor | None,
) -> Tensor:
    return mixture(x, experts, weights, gate_up, down, addend, quant_type=QuantType.No)


def mixture(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    addend: Tensor | None,
    **quantization: Any,
) -> Tensor:
    shuffled = all(getattr(matrix, "is_shuffled", False) for matrix in (gate_up, down))
    require(shuffled, "the aiter backend takes experts from Operation.arranged")
    out = fused_moe(
        hidden_states=x,
        w1=gate_up,
        w2=down,
        topk_weight=weights * (experts >= 0),
        topk_ids=experts.clamp_min(0),
        activation=ActivationType.Silu,
        **quantization,
    )
    return out if addend is None else out.add_(addend)
