"""KDA's input activations, shared by prefill and decode."""

import triton
import triton.language as tl

from disagg_kernels import kda
from disagg_kernels.triton_common import sigmoid

L2_EPS = tl.constexpr(kda.L2_EPS)


@triton.jit
def unit(x):
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + L2_EPS)


@triton.jit
def log_decay(z, rate, LOWER_BOUND: tl.constexpr):
    if LOWER_BOUND is None:
        small = tl.exp(-tl.abs(z))
        # log(1 + small) would round away exactly the channels that forget slowly.
        series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0)))
        return -rate * (tl.maximum(z, 0.0) + tl.where(small < 0.02, series, tl.log(1.0 + small)))
    else:
        return LOWER_BOUND * sigmoid(rate * z)
