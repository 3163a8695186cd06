"""Turns each head's mixture of latents into its values, in Triton where they are also rounded."""

import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.mla import reference
from disagg_kernels.rounding import Activations, Rounded
from disagg_kernels.triton_common import cdiv
from disagg_kernels.triton_pdl import pdl_wait, with_pdl
from disagg_kernels.triton_rounding import store_rounded

BLOCK_T, BLOCK_V, BLOCK_K = 128, 128, 64


@with_pdl
@triton.jit(do_not_specialize=["tokens", "scales_stride"])
def _expand(
    latents_ptr, weights_ptr, values_ptr, scales_ptr, tokens, scales_stride, head_stride,
    HEADS: tl.constexpr, RANK: tl.constexpr, DIM: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    pdl_wait()
    PARTS: tl.constexpr = DIM // BLOCK_V
    block, head = tl.program_id(0), tl.program_id(0) // PARTS
    numbers = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)
    live, rows = numbers < tokens, tl.minimum(numbers, tokens - 1).to(tl.int64)
    lanes, depth = tl.arange(0, BLOCK_V), tl.arange(0, BLOCK_K)
    latents_ptrs = latents_ptr + (rows[:, None] * HEADS + head) * RANK + depth[None, :]
    channels = block % PARTS * BLOCK_V + lanes
    weights_ptrs = weights_ptr + head * head_stride + channels[None, :] * RANK + depth[:, None]
    total = tl.zeros((BLOCK_T, BLOCK_V), tl.float32)
    for first in range(0, RANK, BLOCK_K):
        total = tl.dot(tl.load(latents_ptrs + first), tl.load(weights_ptrs + first), total)
    total = total.to(latents_ptr.dtype.element_ty).to(tl.float32)  # as when it is rounded apart
    blocks = rows * (HEADS * PARTS) + block
    values_ptrs = values_ptr + blocks[:, None] * BLOCK_V + lanes[None, :]
    store_rounded(
        total, values_ptrs, scales_ptr + block * scales_stride + rows, live[:, None], live
    )


def expand_latents(latents: Tensor, weights: Tensor, rounding: int | None = None) -> Activations:
    tokens, (heads, dim, rank) = len(latents), weights.shape
    if rounding != BLOCK_V or dim % BLOCK_V or rank % BLOCK_K:
        return reference.expand_latents(latents, weights)
    out = Rounded.empty(latents, heads * dim, BLOCK_V)
    _expand[(heads * dim // BLOCK_V, cdiv(tokens, BLOCK_T))](
        latents, weights, out.values, out.scales, tokens, out.scales.stride(1), weights.stride(0),
        heads, rank, dim, BLOCK_T, BLOCK_V, BLOCK_K, num_warps=8, num_stages=3,
    )  # fmt: skip
    return out
