"""Token sampling in Triton.

One program a row. It finds the best score, and unless greedy, reads the row again to draw.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.sampling import Rules, noise

_STEP, _FIRST, _SECOND = map(tl.constexpr, noise.SPLITMIX)
_LOWEST = tl.constexpr(float("-inf"))


@triton.jit
def _mix(x):
    x = (x ^ (x >> 30)) * _FIRST
    x = (x ^ (x >> 27)) * _SECOND
    return x ^ (x >> 31)


@triton.jit
def _gumbel(key, ids):
    bits = _mix(key + ids.to(tl.uint64) * _STEP)
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-63, 1 - 2.0**-24)
    series = u * (u * (u * (u * 0.25 + 1 / 3) + 0.5) + 1)  # of -log(1 - u), where that would round
    return -tl.log(tl.where(u < 2.0**-6, series, -tl.log(-u + 1)))


@triton.jit
def _allowed(row, mask_ptr, masked, ids, VOCABULARY: tl.constexpr):
    inside = ids < VOCABULARY
    words = tl.load(mask_ptr + ids // 32, inside & masked, other=-1)
    return tl.load(row + ids, inside & ((words >> (ids % 32)) & 1 != 0), other=_LOWEST)


@triton.jit
def _first_of_best(values, ids):
    return tl.min(tl.where(values == tl.max(values), ids, 1 << 30))


@triton.jit(do_not_specialize=["stride"])
def _pick(
    scores_ptr, records_ptr, masks_ptr, out_ptr, stride,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    number, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row, record = scores_ptr + number * stride, records_ptr + 8 * number
    settings, place = (record + 4).to(tl.pointer_type(tl.float32)), tl.load(record + 7)
    mask_ptr = masks_ptr + tl.maximum(place, 0) * ((VOCABULARY + 31) // 32)
    best, best_ids = tl.full([BLOCK], _LOWEST, tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCABULARY, BLOCK):
        scores = _allowed(row, mask_ptr, place >= 0, first + lanes, VOCABULARY)
        better = scores > best  # never of a NaN
        best, best_ids = tl.where(better, scores, best), tl.where(better, first + lanes, best_ids)

    temperature = tl.load(settings)
    if temperature > 0:
        top, floor, least = tl.max(best), tl.load(settings + 1), tl.load(settings + 2)
        keys = record.to(tl.pointer_type(tl.uint64))
        key = _mix(_mix(tl.load(keys) + _STEP) + tl.load(keys + 1) * _STEP)
        best = tl.full([BLOCK], _LOWEST, tl.float32)
        for first in range(0, VOCABULARY, BLOCK):
            ids = first + lanes
            scores = _allowed(row, mask_ptr, place >= 0, ids, VOCABULARY)
            scaled = (scores - top) / temperature
            noisy = scaled + _gumbel(key, ids)
            better = (noisy > best) & (scaled >= floor) & (scores >= least)
            best, best_ids = tl.where(better, noisy, best), tl.where(better, ids, best_ids)
    tl.store(out_ptr + number, _first_of_best(best, best_ids))


def pick_tokens(scores: Tensor, rules: Rules) -> Tensor:
    rows, vocabulary = scores.shape
    out = scores.new_empty(rows, dtype=torch.int64)
    masks = rules.masks if len(rules.masks) else rules.records  # an empty tensor has no address
    _pick[(rows,)](
        scores, rules.records, masks, out, scores.stride(0), vocabulary,
        BLOCK=min(4096, triton.next_power_of_2(vocabulary)), num_warps=16,
    )  # fmt: skip
    return out
