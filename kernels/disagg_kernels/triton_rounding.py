"""Rounds a product's inputs to e4m3, with a scale for each token and block of columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.moe import Limit
from disagg_kernels.moe.triton_experts import activate, limit_constants
from disagg_kernels.triton_packing import E4M3_MAX, own_scale

LEAST_SCALE = tl.constexpr(2.0**-100)
VALUES_A_PROGRAM = 2048


@triton.jit(do_not_specialize=["token_stride", "block_stride"])
def _round(
    x_ptr, out_ptr, scales_ptr, x_stride, token_stride, block_stride,
    K: tl.constexpr, GATED: tl.constexpr,
    LIMIT: tl.constexpr, SOFT_GATE: tl.constexpr, SOFT_UP: tl.constexpr,
    GROUPS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (K + SPAN - 1) // SPAN
    token = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    columns = groups[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
    x_ptrs, inside = x_ptr + token * x_stride + columns, columns < K
    x = tl.load(x_ptrs, inside, other=0.0).to(tl.float32)
    if GATED:
        up = tl.load(x_ptrs + K, inside, other=0.0).to(tl.float32)
        x = activate(x, up, LIMIT, SOFT_GATE, SOFT_UP)
    largest = tl.max(tl.where(x != x, float("inf"), tl.abs(x)), 1)  # or max would drop a NaN
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    scales = own_scale(tl.maximum(largest / E4M3_MAX, LEAST_SCALE), DTYPE)
    tl.store(scales_ptr + token * token_stride + groups * block_stride, scales, groups < ACROSS)
    tl.store(out_ptr + token * K + columns, (x * (1.0 / scales)[:, None]).to(DTYPE), inside)


def new_scales(like: Tensor, tokens: int, blocks: int, by_block: bool) -> Tensor:
    """Empty fp32 [tokens, blocks]. `by_block` lays each block's scales together, from 16 bytes."""
    if by_block:
        return like.new_empty(blocks, tokens + -tokens % 4, dtype=torch.float32).T[:tokens]
    return like.new_empty(tokens, blocks, dtype=torch.float32)


def rounded(
    x: Tensor,
    block_columns: int,
    e4m3: torch.dtype,
    *,
    gated: bool = False,
    limit: Limit = None,
    by_block: bool = False,
) -> tuple[Tensor, Tensor]:
    """Values [T, K] and scales [T, blocks]: of x, or of swiglu(x [T, 2 K]) if it is `gated`."""
    tokens, columns = len(x), x.shape[1] // 2 if gated else x.shape[1]
    span = triton.next_power_of_2(min(block_columns, columns))
    across = triton.cdiv(columns, span)
    groups = min(triton.next_power_of_2(across), max(1, VALUES_A_PROGRAM // span))
    values = x.new_empty(tokens, columns, dtype=e4m3)
    scales = new_scales(x, tokens, across, by_block)
    _round[(tokens, triton.cdiv(across, groups))](
        x, values, scales, x.stride(0), *scales.stride(), columns, gated, *limit_constants(limit),
        groups, span, num_warps=min(16, max(4, span // 1024)),
    )  # fmt: skip
    return values, scales
