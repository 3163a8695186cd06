"""Rounds a product's inputs to e4m3, with a scale for each token and block of columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.moe import Limit
from disagg_kernels.moe.triton_experts import activate, limit_constants
from disagg_kernels.rounding import Rounded
from disagg_kernels.triton_common import cdiv, next_power_of_2
from disagg_kernels.triton_packing import E4M3_MAX, own_scale
from disagg_kernels.triton_pdl import pdl_wait, with_pdl

LEAST_SCALE = tl.constexpr(2.0**-100)
VALUES_A_PROGRAM = 2048


@triton.jit
def store_rounded(x, values_ptrs, scales_ptrs, inside, live):
    """Rounds fp32 x [blocks, columns] under a scale for each block. The pointers and masks have the
    shapes of x and of its blocks."""
    largest = tl.max(tl.where(x != x, float("inf"), tl.abs(x)), 1)  # or max would drop a NaN
    DTYPE: tl.constexpr = values_ptrs.dtype.element_ty
    scales = own_scale(tl.maximum(largest / E4M3_MAX, LEAST_SCALE), DTYPE)
    tl.store(scales_ptrs, scales, live)
    tl.store(values_ptrs, (x * (1.0 / scales)[:, None]).to(DTYPE), inside)


@triton.jit
def store_rounded_token(
    x, token, values_ptr, scales_ptr, scales_stride, DIM: tl.constexpr, SPAN: tl.constexpr
):
    """Rounds one token's x, in any shape that pads its DIM columns, as `targets` of a Rounded.
    Give it the 16-bit values, so that the result is that of rounding them apart."""
    blocks, ACROSS = tl.arange(0, x.numel // SPAN), (DIM + SPAN - 1) // SPAN
    columns = blocks[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
    store_rounded(
        tl.where(columns < DIM, x.to(tl.float32).reshape(columns.shape), 0.0),
        values_ptr + token * DIM + columns, scales_ptr + blocks * scales_stride + token,
        columns < DIM, blocks < ACROSS,
    )  # fmt: skip


def targets(out: Rounded | None) -> tuple[Tensor | None, Tensor | None, int]:
    """A kernel's arguments for an output that it may round."""
    return (out.values, out.scales, out.scales.stride(1)) if out else (None, None, 0)


@with_pdl
@triton.jit(do_not_specialize=["token_stride", "block_stride"])
def _round(
    x_ptr, out_ptr, scales_ptr, x_stride, token_stride, block_stride,
    K: tl.constexpr, GATED: tl.constexpr,
    LIMIT: tl.constexpr, GATE_LIMIT: tl.constexpr, SOFT_UP: tl.constexpr,
    GROUPS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    pdl_wait()
    ACROSS: tl.constexpr = (K + SPAN - 1) // SPAN
    token = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    columns = groups[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
    x_ptrs, inside = x_ptr + token * x_stride + columns, columns < K
    x = tl.load(x_ptrs, inside, other=0.0).to(tl.float32)
    if GATED:
        up = tl.load(x_ptrs + K, inside, other=0.0).to(tl.float32)
        x = activate(x, up, LIMIT, GATE_LIMIT, SOFT_UP)
    scales_ptrs = scales_ptr + token * token_stride + groups * block_stride
    store_rounded(x, out_ptr + token * K + columns, scales_ptrs, inside, groups < ACROSS)


def rounded(
    x: Tensor,
    block_columns: int,
    e4m3: torch.dtype,
    *,
    gated: bool = False,
    limit: Limit = None,
    by_block: bool = True,
) -> Rounded:
    """Of x, or of swiglu(x [T, 2 K]) if it is `gated`."""
    columns = x.shape[1] // 2 if gated else x.shape[1]
    span = next_power_of_2(min(block_columns, columns))
    out, across = (
        Rounded.empty(x, columns, span, e4m3, by_block=by_block),
        cdiv(columns, span),
    )
    groups = min(next_power_of_2(across), max(1, VALUES_A_PROGRAM // span))
    _round[(len(x), cdiv(across, groups))](
        x, out.values, out.scales, x.stride(0), *out.scales.stride(), columns, gated,
        *limit_constants(limit), groups, span, num_warps=min(16, max(4, span // 1024)),
    )  # fmt: skip
    return out
