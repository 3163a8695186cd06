"""RMSNorm in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.rounding import Activations, Rounded
from disagg_kernels.triton_common import cdiv, load_tile, next_power_of_2, sigmoid, store_tile
from disagg_kernels.triton_pdl import pdl_wait, with_pdl
from disagg_kernels.triton_rounding import store_rounded, store_rounded_token, targets

BLOCK_ROWS = 16


@with_pdl
@triton.jit(do_not_specialize=["scales_stride"])
def _rms_norm(
    x_ptr, addend_ptr, weight_ptr, out_ptr, values_ptr, scales_ptr, scales_stride, x_stride, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
    SPAN: tl.constexpr,
):  # fmt: skip
    token, heads = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_H)
    valid, offsets = heads < HEADS, (token * HEADS + heads) * DIM
    x_ptrs, channels = x_ptr + token * x_stride + heads * DIM, tl.arange(0, BLOCK_D)
    weight = tl.load(weight_ptr + channels, channels < DIM).to(tl.float32)
    pdl_wait()
    x = load_tile(x_ptrs, valid, DIM, BLOCK_D).to(tl.float32)
    if addend_ptr is not None:
        x += load_tile(addend_ptr + offsets, valid, DIM, BLOCK_D)
    normed = x * tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None] * weight[None, :]
    if addend_ptr is not None:
        tl.debug_barrier()  # a small row is loaded by several warps: none may see the sum
        store_tile(x_ptrs, x, valid, DIM)
    store_tile(out_ptr + offsets, normed, valid, DIM)
    if values_ptr is not None:
        stored = normed.to(out_ptr.dtype.element_ty)
        store_rounded_token(stored, token, values_ptr, scales_ptr, scales_stride, DIM, SPAN)


@triton.jit
def opened(gate, silu):
    """An output gate. `silu` is no constant, so one compiled kernel serves both kinds."""
    return sigmoid(gate) * tl.where(silu != 0, gate, 1.0)


@with_pdl
@triton.jit(do_not_specialize=["scales_stride", "row_count", "silu"])
def _gated_norm(
    x_ptr, gate_ptr, weight_ptr, values_ptr, scales_ptr, scales_stride, gate_stride, row_count, eps,
    silu, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
    BY_TOKEN: tl.constexpr,
):  # fmt: skip
    """BY_TOKEN, a program takes all heads of one token, which share a scale."""
    pdl_wait()
    first = tl.program_id(0) * (HEADS if BY_TOKEN else BLOCK_R)
    rows = first + tl.arange(0, BLOCK_R)  # token * HEADS + head
    valid = rows < (first + HEADS if BY_TOKEN else row_count)
    x_ptrs = x_ptr + rows.to(tl.int64) * DIM
    gate_ptrs = gate_ptr + (rows // HEADS).to(tl.int64) * gate_stride + rows % HEADS * DIM
    x = load_tile(x_ptrs, valid, DIM, BLOCK_D).to(tl.float32)
    gate = load_tile(gate_ptrs, valid, DIM, BLOCK_D).to(tl.float32)
    channels = tl.arange(0, BLOCK_D)
    weight = tl.load(weight_ptr + channels, channels < DIM).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None] * weight[None, :]
    out = (normed * opened(gate, silu)).to(x_ptr.dtype.element_ty)
    if values_ptr is None:
        store_tile(x_ptrs, out, valid, DIM)
    elif BY_TOKEN:
        token = tl.program_id(0).to(tl.int64)
        store_rounded_token(out, token, values_ptr, scales_ptr, 0, HEADS * DIM, BLOCK_R * DIM)
    else:
        values_ptrs = values_ptr + rows.to(tl.int64)[:, None] * DIM + channels[None, :]
        scales_ptrs = scales_ptr + rows % HEADS * scales_stride + rows // HEADS
        store_rounded(out.to(tl.float32), values_ptrs, scales_ptrs, valid[:, None], valid)


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, addend: Tensor | None, rounding: int | None = None
) -> Activations:
    out, heads, dim = x.new_empty(x.shape), x.shape[1] if x.dim() == 3 else 1, x.shape[-1]
    block_h, block_d = next_power_of_2(heads), next_power_of_2(dim)
    span = next_power_of_2(min(rounding or dim, dim))
    both = Rounded.empty(out, dim, span, keep=True) if rounding else None
    _rms_norm[(len(x),)](
        x, addend, weight, out, *targets(both), x.stride(0), eps, heads, dim, block_h, block_d,
        span, num_warps=8 if block_h * block_d > 2048 else 4,
    )  # fmt: skip
    return both or out


def gated_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool, rounding: int | None = None
) -> Activations:
    tokens, heads, dim = x.shape
    span = min(rounding, heads * dim) if rounding and dim.bit_count() == 1 else 0
    out = Rounded.empty(x, heads * dim, span) if span in (dim, heads * dim) else None
    by_token = span == heads * dim
    rows = next_power_of_2(heads) if by_token else BLOCK_ROWS
    programs = tokens if by_token else cdiv(tokens * heads, rows)
    _gated_norm[(programs,)](
        x, gate, weight, *targets(out), gate.stride(0), tokens * heads, eps, int(silu),
        heads, dim, rows, next_power_of_2(dim), by_token, num_warps=8 if rows > 16 else 4,
    )  # fmt: skip
    return out or x
