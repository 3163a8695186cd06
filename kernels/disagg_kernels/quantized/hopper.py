"""Quantized GEMMs on Hopper: picks the CUDA kernel for a format and batch, or else Triton's."""

import torch
from torch import Tensor

from disagg_kernels.gemv import most_routed_tokens
from disagg_kernels.moe import Limit
from disagg_kernels.moe.hopper_sort import MOST_EXPERTS, sort_pairs
from disagg_kernels.moe.triton_experts import mix_rows, swiglu
from disagg_kernels.quantized import (
    hopper_four_bit,
    hopper_four_bit_gemv,
    hopper_fp8,
    hopper_widening,
    triton,
)
from disagg_kernels.quantized.matrix import Quantized
from disagg_kernels.rounding import FEW_TOKENS, Activations, Rounded, plain
from disagg_kernels.triton_rounding import rounded

FEW_PAIRS_PER_EXPERT = 16  # as FEW_TOKENS
TRITON_TOKENS = 16  # whose tile is so narrow that Triton keeps up with memory


def obstacle(dtype: torch.dtype, weights: tuple[Quantized, ...]) -> str | None:
    if dtype != torch.bfloat16:
        return "it needs bfloat16"
    *first, last = weights
    stacked = len(last.shape) == 3
    if stacked and last.shape[0] > MOST_EXPERTS:
        return f"it takes at most {MOST_EXPERTS} experts"
    if hopper_fp8.multiplies(last) and all(hopper_fp8.multiplies(m, gated=True) for m in first):
        return None
    if stacked and all(map(hopper_four_bit.multiplies, weights)):
        return None
    return "it needs fp8 by channel or in blocks of 128, or 4-bit experts, in widths of 128s"


def arrange(matrix: Quantized) -> Quantized:
    return hopper_four_bit.arrange(matrix) if matrix.four_bit else matrix


def quantised_linear(x: Activations, matrix: Quantized, bias: Tensor | None) -> Tensor:
    if len(x) <= FEW_TOKENS:
        few = triton.quantised_linear if len(x) <= TRITON_TOKENS else hopper_widening.product
        return few(plain(x), matrix, bias)
    return hopper_fp8.product(_rounded(x, matrix), matrix, bias)


def quantised_mlp(x: Activations, gate_up: Quantized, down: Quantized, limit: Limit) -> Tensor:
    if len(x) <= FEW_TOKENS:
        return quantised_linear(swiglu(quantised_linear(x, gate_up, None), limit), down, None)
    source = _rounded(x, gate_up)
    return hopper_fp8.product(hopper_fp8.gated_product(source, gate_up, limit), down)


def quantised_experts(
    x: Activations,
    experts: Tensor,
    weights: Tensor,
    gate_up: Quantized,
    down: Quantized,
    limit: Limit,
    addend: Tensor | None,
) -> Tensor:
    count = len(down.values)
    # Unpacking an expert once for each of its tokens pays only while few share one. This is not
    # gemv_experts, since no other backend can read the arranged weights.
    if down.four_bit and len(x) <= most_routed_tokens(count // 2, experts.shape[1]):
        return hopper_four_bit_gemv.mixture(
            plain(x), experts, weights, gate_up, down, limit, addend
        )
    if down.four_bit:
        tiling = hopper_four_bit.tiling_for(experts.numel(), count)
        pairs = sort_pairs(experts, count, tiling.tokens)
        activations = hopper_four_bit.product(plain(x), gate_up, pairs, tiling, True, limit)
        outputs = hopper_four_bit.product(activations, down, pairs, tiling)
    elif experts.numel() <= FEW_PAIRS_PER_EXPERT * count:
        pairs = sort_pairs(experts, count, hopper_widening.GROUP_TOKENS)
        activations = hopper_widening.grouped_product(plain(x), gate_up, pairs, True, limit)
        outputs = hopper_widening.grouped_product(activations, down, pairs)
    else:
        pairs = sort_pairs(experts, count, hopper_fp8.LARGE.tokens)
        source = hopper_fp8.gated_product(_rounded(x, gate_up), gate_up, limit, pairs)
        outputs = hopper_fp8.product(source, down, pairs=pairs)
    return mix_rows(outputs, pairs.places, weights, addend)


def _rounded(x: Activations, matrix: Quantized) -> Rounded:
    blocks = matrix.scales.shape[-1], matrix.shape[-1] // hopper_fp8.DEPTH
    if isinstance(x, Rounded) and x.scales.shape[1] in blocks:
        return x
    return rounded(plain(x), matrix.block[1], matrix.values.dtype)
