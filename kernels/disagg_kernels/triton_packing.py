"""Triton helpers that quantize to the fp8 cache formats of packing.py."""

import triton
import triton.language as tl

from disagg_kernels import packing

E4M3_MAX = tl.constexpr(packing.E4M3_MAX)
FNUZ_SHRINK = tl.constexpr(packing.SHRINK[packing.E4M3_FNUZ])


@triton.jit
def own_scale(scale, DTYPE: tl.constexpr):
    """The scale under which DTYPE holds what E4M3 would hold under this one."""
    if DTYPE.is_fp8e4b8():
        scale *= FNUZ_SHRINK
    return scale


@triton.jit
def e4m3(x, scale, DTYPE: tl.constexpr):
    LARGEST: tl.constexpr = E4M3_MAX / FNUZ_SHRINK if DTYPE.is_fp8e4b8() else E4M3_MAX
    limited = tl.clamp(tl.div_rn(x, scale), -LARGEST, LARGEST, propagate_nan=tl.PropagateNan.ALL)
    return limited.to(DTYPE)


@triton.jit
def quantized(x, LEAST_SCALE: tl.constexpr, POW2: tl.constexpr, DTYPE: tl.constexpr):
    """The values of fp32 x [rows, n], and its scales. A row that is not finite has a scale of NaN,
    for readers that do not decode e4m3's own."""
    largest = tl.max(tl.where(x != x, float("inf"), tl.abs(x)), 1)
    scales = tl.maximum(tl.div_rn(largest, E4M3_MAX), LEAST_SCALE)
    if POW2:
        bits = (scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        scales = bits.to(tl.float32, bitcast=True)
    scales = own_scale(tl.where(scales == float("inf"), float("nan"), scales), DTYPE)
    return e4m3(x, scales[:, None], DTYPE), scales


def scale_rule(scale_format: packing.ScaleFormat | None) -> tuple[float | None, bool]:
    """LEAST_SCALE and POW2."""
    return packing.LEAST_SCALE[scale_format] if scale_format else None, scale_format == "pow2_fp32"
