"""Online softmax in base 2, shared by the Triton attention kernels."""

import triton
import triton.language as tl

from disagg_kernels.triton_common import dot

# Finite, so that a tile with nothing to attend to gives exp2(-inf - FLOOR) = 0 and not NaN.
FLOOR = tl.constexpr(-1e30)


@triton.jit
def accumulate(scores, scale, values, peak, mass, total):
    """Fold scores [queries, keys] (-inf where masked) and their values into the running sums."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    shrink = tl.exp2(peak - new_peak)
    total = dot(weights.to(values.dtype), values, total * shrink[:, None])
    return new_peak, mass * shrink + tl.sum(weights, 1), total


@triton.jit
def finish(peak, mass, total):
    """The output and its log-sum-exp; a query that saw no key gives zeros."""
    mass = tl.where(mass == 0, 1.0, mass)
    return total * (1.0 / mass)[:, None], peak + tl.log2(mass)
