"""Writing the formats of packing.py."""

import triton
import triton.language as tl

from disagg_kernels import packing

E4M3_MAX = tl.constexpr(packing.E4M3_MAX)


@triton.jit
def e4m3(x, scale):
    limited = tl.clamp(tl.div_rn(x, scale), -E4M3_MAX, E4M3_MAX, propagate_nan=tl.PropagateNan.ALL)
    return limited.to(tl.float8e4nv)


@triton.jit
def quantised(x, LEAST_SCALE: tl.constexpr, POW2: tl.constexpr):
    """The values of fp32 x [rows, n], and its scales. A row that is not finite has a scale of NaN,
    for readers that do not decode e4m3's own."""
    largest = tl.max(tl.where(x != x, float("inf"), tl.abs(x)), 1)
    scales = tl.maximum(tl.div_rn(largest, E4M3_MAX), LEAST_SCALE)
    if POW2:
        bits = (scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        scales = bits.to(tl.float32, bitcast=True)
    scales = tl.where(scales == float("inf"), float("nan"), scales)
    return e4m3(x, scales[:, None]), scales


def scale_rule(scale_format: packing.ScaleFormat | None) -> tuple[float | None, bool]:
    """LEAST_SCALE and POW2."""
    return packing.LEAST_SCALE[scale_format] if scale_format else None, scale_format == "pow2_fp32"
