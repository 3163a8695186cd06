"""Quantized GEMM kernels in Triton, dense and grouped, built on one tile function.

N and K are a matrix's rows and columns, and SCALE_N and SCALE_K those of its blocks. With scales
of its own, x is e4m3; without, the weights are widened to its dtype in registers.
"""

import triton
import triton.language as tl

from disagg_kernels.moe.triton_experts import find_tile
from disagg_kernels.triton_common import dot, load_tile
from disagg_kernels.triton_pdl import pdl_wait, with_pdl

BAND = tl.constexpr(8)  # tiles of tokens that run together, and so share weights in the L2 cache


@triton.jit
def _widened(values, DTYPE: tl.constexpr):
    """Converts e4m3 values to DTYPE.

    Hopper's own conversion to bf16 is too slow to keep up with memory; these values
    have so few bits that the top half of their fp32 is the same number.
    """
    if DTYPE.is_bf16():
        bits = values.to(tl.float16).to(tl.float32).to(tl.uint32, bitcast=True)
        return (bits >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        return values.to(DTYPE)


@triton.jit
def _e2m1(packed):
    """bf16 [rows, 2 n] from bytes [rows, n]. Each product puts both codes' magnitudes, or signs,
    where two bf16 have theirs, which gives their values over 2^126."""
    byte = packed.to(tl.uint32)
    pair = ((byte * 0x00040040) & 0x01C001C0) | ((byte * 0x01001000) & 0x80008000)
    halves = tl.join(pair.to(tl.uint16), (pair >> 16).to(tl.uint16))
    codes = tl.reshape(halves, (packed.shape[0], 2 * packed.shape[1]))
    return codes.to(tl.bfloat16, bitcast=True) * _power_of_two(tl.full((1, 1), 253, tl.uint8))


@triton.jit
def _power_of_two(exponents):
    """2^(byte - 127) in bf16."""
    return (exponents.to(tl.uint16) << 7).to(tl.bfloat16, bitcast=True)


@triton.jit
def _int4(packed):
    """fp32 [rows, 2 n] from bytes [rows, n]. A code in the low bits of 2^23 is added to it."""
    byte = packed.to(tl.uint32)
    codes = tl.reshape(tl.join(byte & 15, byte >> 4), (packed.shape[0], 2 * packed.shape[1]))
    return (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 8)


@triton.jit
def _e4m3(scales):
    """bf16 from e4m3 bytes. In an fp16's places, their bits read 256 times too small."""
    bits = ((scales.to(tl.uint16) & 0x7F) << 7) | ((scales.to(tl.uint16) & 0x80) << 8)
    return (bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256).to(tl.bfloat16)


@triton.jit
def _scaled_weights(
    value_ptrs, scale_ptrs, real, base, depth,
    K: tl.constexpr, SCALE_K: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr,
    NVFP4: tl.constexpr,
):  # fmt: skip
    """A tile with several scales across."""
    ROWS: tl.constexpr = real.shape[0]
    GROUPS: tl.constexpr = (BLOCK_K + SCALE_K - 1) // SCALE_K
    groups = GROUPS if K % BLOCK_K == 0 else tl.cdiv(depth, SCALE_K)
    scales = load_tile(scale_ptrs + base // SCALE_K, real, groups, GROUPS)
    if value_ptrs.dtype.element_ty == tl.uint8:
        packed = load_tile(value_ptrs + base // 2, real, depth // 2, BLOCK_K // 2)
        if scale_ptrs.dtype.element_ty != tl.uint8:
            values = _int4(packed)
        elif NVFP4:
            values, scales = _e2m1(packed), _e4m3(scales)
        else:
            values, scales = _e2m1(packed), _power_of_two(scales)
    else:
        values = load_tile(value_ptrs + base, real, depth, BLOCK_K).to(tl.float32)
    scaled = tl.reshape(values, (ROWS, GROUPS, BLOCK_K // GROUPS)) * scales[:, :, None]
    return tl.reshape(scaled, (ROWS, BLOCK_K)).to(DTYPE)


@triton.jit
def _tile(
    x_ptr, x_scales_ptr, x_stride, tokens, live, values_ptr, scales_ptr, row_scales_ptr, top,
    first, end,
    N: tl.constexpr, K: tl.constexpr, SCALE_N: tl.constexpr, SCALE_K: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, WEIGHTS_LEFT: tl.constexpr,
):  # fmt: skip
    """fp32 [tokens, BLOCK_N]: the rows from `top`, summed over the columns `first` to `end`."""
    BLOCK_M: tl.constexpr = tokens.shape[0]
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    FOUR_BIT: tl.constexpr = values_ptr.dtype.element_ty == tl.uint8
    ACROSS: tl.constexpr = (K + SCALE_K - 1) // SCALE_K
    SCALE_WEIGHTS: tl.constexpr = FOUR_BIT or (ACROSS > 1 and SCALE_K < BLOCK_K)
    rows = top + tl.arange(0, BLOCK_N)
    real = (rows < N) | (N % BLOCK_N == 0)
    x_ptrs = x_ptr + tokens.to(tl.int64) * x_stride
    value_ptrs = values_ptr + rows.to(tl.int64) * (K // 2 if FOUR_BIT else K)
    if SCALE_N % BLOCK_N == 0 and not SCALE_WEIGHTS:  # one number a step
        scale_ptrs = scales_ptr + top // SCALE_N * ACROSS + tl.arange(0, 1)
    else:
        scale_ptrs = scales_ptr + tl.minimum(rows, N - 1) // SCALE_N * ACROSS

    total = tl.zeros((BLOCK_N, BLOCK_M) if WEIGHTS_LEFT else (BLOCK_M, BLOCK_N), tl.float32)
    for base in range(first, end, BLOCK_K):
        base = tl.multiple_of(base, BLOCK_K)
        depth = BLOCK_K if K % BLOCK_K == 0 else K - base
        x = load_tile(x_ptrs + base, live, depth, BLOCK_K)
        if SCALE_WEIGHTS:
            w = _scaled_weights(
                value_ptrs, scale_ptrs, real, base, depth, K, SCALE_K, BLOCK_K, DTYPE,
                row_scales_ptr is not None,
            )  # fmt: skip
        else:
            w = _widened(load_tile(value_ptrs + base, real, depth, BLOCK_K), DTYPE)
        if WEIGHTS_LEFT:
            left, right = w, tl.trans(x)
        else:
            left, right = x, tl.trans(w)
        if SCALE_WEIGHTS or ACROSS == 1:
            total = dot(left, right, total)
        else:
            at = base // SCALE_K
            scales = _scales(scale_ptrs, x_scales_ptr, tokens * ACROSS, live, at, WEIGHTS_LEFT)
            total += dot(left, right) * scales
    if ACROSS == 1 and not SCALE_WEIGHTS:
        total *= _scales(scale_ptrs, x_scales_ptr, tokens, live, 0, WEIGHTS_LEFT)
    if WEIGHTS_LEFT:
        total = tl.trans(total)
    if row_scales_ptr is not None:
        total *= tl.load(row_scales_ptr + rows, real, other=0.0)[None, :]
    return total


@triton.jit
def _scales(scale_ptrs, x_scales_ptr, x_offsets, live, at, WEIGHTS_LEFT: tl.constexpr):
    """The weights' scales times the tokens', shaped to multiply a product."""
    scales = tl.expand_dims(tl.load(scale_ptrs + at), 1 if WEIGHTS_LEFT else 0)
    if x_scales_ptr is not None:
        x_scales = tl.load(x_scales_ptr + x_offsets + at, live, other=0.0)
        scales = scales * tl.expand_dims(x_scales, 0 if WEIGHTS_LEFT else 1)
    return scales


@with_pdl
@triton.jit(do_not_specialize=["count"])
def linear_product(
    x_ptr, x_scales_ptr, values_ptr, scales_ptr, row_scales_ptr, bias_ptr, out_ptr, x_stride, count,
    SPAN: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SCALE_N: tl.constexpr,
    SCALE_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    WEIGHTS_LEFT: tl.constexpr,
):  # fmt: skip
    """Dense GEMM with optional split-K.

    out is [count, splits, N]: each split sums over SPAN columns, and the first has the bias.
    """
    pdl_wait()
    ROW_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    SPLITS: tl.constexpr = (K + SPAN - 1) // SPAN
    band, place = tl.program_id(0) // (BAND * ROW_TILES), tl.program_id(0) % (BAND * ROW_TILES)
    height = tl.minimum(tl.cdiv(count, BLOCK_M) - band * BAND, BAND)
    tokens = (band * BAND + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    top, live = place // height * BLOCK_N, tokens < count
    split = tl.program_id(1) if SPLITS > 1 else 0
    total = _tile(
        x_ptr, x_scales_ptr, x_stride, tokens, live, values_ptr, scales_ptr, row_scales_ptr, top,
        split * SPAN, tl.minimum(split * SPAN + SPAN, K),
        N, K, SCALE_N, SCALE_K, BLOCK_N, BLOCK_K, WEIGHTS_LEFT,
    )  # fmt: skip
    rows = top + tl.arange(0, BLOCK_N)[None, :]
    if bias_ptr is not None:
        total += tl.load(bias_ptr + rows, (rows < N) & (split == 0), other=0.0)
    out_ptrs = out_ptr + (tokens[:, None].to(tl.int64) * SPLITS + split) * N + rows
    tl.store(out_ptrs, total, live[:, None] & (rows < N))


@with_pdl
@triton.jit
def expert_product(
    x_ptr, x_scales_ptr, values_ptr, scales_ptr, row_scales_ptr, out_ptr, order_ptr, bounds_ptr,
    weights_ptr, EXPERTS: tl.constexpr, ACTIVE: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    SCALE_N: tl.constexpr, SCALE_K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, WEIGHTS_LEFT: tl.constexpr,
):  # fmt: skip
    """Grouped GEMM over sorted pairs.

    Without weights: tokens -> gate and up, in sorted order. With: activations -> each pair's
    weighted output, in the pairs' own order.
    """
    pdl_wait()
    ROW_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    expert, first, end = find_tile(bounds_ptr, tl.program_id(0) // ROW_TILES, EXPERTS, BLOCK_M)
    if expert >= EXPERTS:
        return
    places, top = first + tl.arange(0, BLOCK_M), tl.program_id(0) % ROW_TILES * BLOCK_N
    live = places < end
    pairs = tl.load(order_ptr + places, live, other=0)
    if weights_ptr is None:
        sources, targets = pairs // ACTIVE, places
    else:
        sources, targets = places, pairs
    values_ptr += expert * N * (K // 2 if values_ptr.dtype.element_ty == tl.uint8 else K)
    scales_ptr += expert * ((N + SCALE_N - 1) // SCALE_N * ((K + SCALE_K - 1) // SCALE_K))
    if row_scales_ptr is not None:
        row_scales_ptr += expert * N
    total = _tile(
        x_ptr, x_scales_ptr, K, sources, live, values_ptr, scales_ptr, row_scales_ptr, top, 0, K,
        N, K, SCALE_N, SCALE_K, BLOCK_N, BLOCK_K, WEIGHTS_LEFT,
    )  # fmt: skip
    if weights_ptr is not None:
        total *= tl.load(weights_ptr + pairs)[:, None]
    rows = top + tl.arange(0, BLOCK_N)[None, :]
    tl.store(out_ptr + targets[:, None].to(tl.int64) * N + rows, total, live[:, None] & (rows < N))


@triton.jit
def dequantize(
    values_ptr, scales_ptr, row_scales_ptr, out_ptr, N: tl.constexpr, K: tl.constexpr,
    SCALE_K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Writes a 4-bit matrix in 16 bits."""
    rows = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    base, columns = tl.program_id(0) * BLOCK_K, tl.arange(0, BLOCK_K)[None, :]
    depth = BLOCK_K if K % BLOCK_K == 0 else K - base
    weights = _scaled_weights(
        values_ptr + rows * (K // 2), scales_ptr + rows * ((K + SCALE_K - 1) // SCALE_K), rows < N,
        base, depth, K, SCALE_K, BLOCK_K, tl.float32, row_scales_ptr is not None,
    )  # fmt: skip
    if row_scales_ptr is not None:
        weights *= tl.load(row_scales_ptr + rows, rows < N)[:, None]
    inside = (rows[:, None] < N) & (columns < depth)
    tl.store(out_ptr + rows[:, None] * K + base + columns, weights, inside)
