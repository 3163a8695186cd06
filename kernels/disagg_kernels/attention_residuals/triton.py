"""Attention residuals in Triton.

One program a token, which reads each candidate once and keeps a running softmax.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.rounding import Activations, Rounded
from disagg_kernels.triton_common import next_power_of_2
from disagg_kernels.triton_pdl import pdl_wait, with_pdl
from disagg_kernels.triton_rounding import store_rounded_token, targets


@triton.jit
def _shrink(x, eps, HIDDEN: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x) / HIDDEN + eps)


@with_pdl
@triton.jit(do_not_specialize=["scales_stride", "banked"])
def _depth_read(
    x_ptr, addend_ptr, bank_ptr, query_ptr, norm_ptr, out_ptr, values_ptr, scales_ptr,
    scales_stride, banked, eps, HIDDEN: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    pdl_wait()
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(HIDDEN))
    at, inside = token * HIDDEN + lanes, lanes < HIDDEN
    query = tl.load(query_ptr + lanes, inside, other=0.0)
    mixture = tl.load(x_ptr + at, inside, other=0.0).to(tl.float32)
    if addend_ptr is not None:
        mixture += tl.load(addend_ptr + at, inside, other=0.0)
        tl.debug_barrier()  # a small row is loaded by several warps: none may see the sum
        tl.store(x_ptr + at, mixture, inside)
    best = tl.sum(mixture * query) * _shrink(mixture, eps, HIDDEN)
    mass = tl.full((), 1.0, tl.float32)
    for entry in range(banked):
        row = entry * tl.num_programs(0) + token
        candidate = tl.load(bank_ptr + row * HIDDEN + lanes, inside, other=0.0).to(tl.float32)
        logit = tl.sum(candidate * query) * _shrink(candidate, eps, HIDDEN)
        top = tl.maximum(best, logit)
        old, new = tl.exp(best - top), tl.exp(logit - top)
        mixture, mass, best = mixture * old + candidate * new, mass * old + new, top
    mixture *= 1.0 / mass
    if norm_ptr is not None:
        mixture *= _shrink(mixture, eps, HIDDEN)
        mixture *= tl.load(norm_ptr + lanes, inside, other=0.0)
    tl.store(out_ptr + at, mixture, inside)
    if values_ptr is not None:
        stored = mixture.to(out_ptr.dtype.element_ty)
        store_rounded_token(stored, token, values_ptr, scales_ptr, scales_stride, HIDDEN, SPAN)


def depth_read(
    x: Tensor,
    addend: Tensor | None,
    bank: Tensor,
    banked: int,
    query: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    rounding: int | None = None,
) -> Activations:
    out, hidden = torch.empty_like(x), x.shape[1]
    span = next_power_of_2(min(rounding or hidden, hidden))
    both = Rounded.empty(out, hidden, span, keep=True) if rounding else None
    _depth_read[(len(x),)](
        x, addend, bank, query, norm_weight, out, *targets(both), banked, eps, hidden, span,
        num_warps=8 if hidden > 2048 else 4,
    )  # fmt: skip
    return both or out
