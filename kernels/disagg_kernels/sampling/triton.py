"""Token sampling in Triton.

One program a row. It finds the best score, and unless greedy, reads the row again to draw.

Nothing is sorted. Top-k searches for its last score. Top-p tests the token that was drawn, and if
that lies outside, draws again among better ones. The noise stays the same, so the result is the
token that a draw within the top-p would have given.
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


@triton.jit
def _flipped(bits):
    """Takes a float's bits to an integer in the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _kth_of(ranks, k):
    low = tl.full([], -(1 << 31), tl.int64)
    for bit in range(32):
        pivot = low + (tl.full([], 1 << 31, tl.int64) >> bit)
        low = tl.where(tl.sum((ranks >= pivot.to(tl.int32)).to(tl.int32)) >= k, pivot, low)
    return low


@triton.jit
def _kth_best(row, mask_ptr, masked, k, best, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """A score that the best k reach, and no others but ties. `best` has each lane's best, and since
    few of the best k share a lane, those bound it closely. Each pass narrows the bounds by four."""
    leaders = _flipped(best.to(tl.int32, bitcast=True))
    low, high = _kth_of(leaders, k), tl.max(leaders).to(tl.int64)
    quarter, reached = tl.full([], 0, tl.int64), -1  # the first pass counts those that reach `low`
    while (low < high) & (reached != k):
        ones, twos = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
        threes = tl.zeros([BLOCK], tl.int32)
        one, two = (low + quarter).to(tl.int32), tl.minimum(low + 2 * quarter, high).to(tl.int32)
        three = tl.minimum(low + 3 * quarter, high).to(tl.int32)
        for first in range(0, VOCABULARY, BLOCK):
            scores = _allowed(row, mask_ptr, masked, first + tl.arange(0, BLOCK), VOCABULARY)
            ranks = _flipped(scores.to(tl.int32, bitcast=True))
            ones, twos = ones + (ranks >= one), twos + (ranks >= two)
            threes += ranks >= three
        low, high, reached = _narrowed(low, high, reached, one, tl.sum(ones), k)
        low, high, reached = _narrowed(low, high, reached, two, tl.sum(twos), k)
        low, high, reached = _narrowed(low, high, reached, three, tl.sum(threes), k)
        if (quarter == 0) & (reached > k) & (reached < 2 * k) & (k <= BLOCK):
            high = tl.minimum(high, _kth_of(leaders, 2 * k - reached))
        quarter = (high - low + 3) // 4
    return _flipped(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _narrowed(low, high, reached, pivot, count, k):
    """The bounds, and how many reach the lower, once `count` are known to reach `pivot`."""
    if count >= k:
        low, reached = pivot.to(tl.int64), count
    else:
        high = tl.minimum(high, pivot.to(tl.int64) - 1)
    return low, high, reached


@triton.jit
def _is_past_top_p(
    row, mask_ptr, masked, score, top, temperature, least, top_k, top_p,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    above, total = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    counts = tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCABULARY, BLOCK):
        scores = _allowed(row, mask_ptr, masked, first + tl.arange(0, BLOCK), VOCABULARY)
        shares = tl.where(scores < least, 0.0, tl.exp((scores - top) / temperature))
        above, total = above + tl.where(scores > score, shares, 0.0), total + shares
        counts += scores >= least
    spare = tl.where(top_k > 0, tl.sum(counts) - top_k, 0)  # which tie with the kth
    mass = tl.sum(total) - tl.where(spare > 0, spare * tl.exp((least - top) / temperature), 0.0)
    return (score < top) & (tl.sum(above) >= top_p * mass)


@triton.jit(do_not_specialize=["stride"])
def _pick(
    scores_ptr, records_ptr, masks_ptr, out_ptr, stride,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    number, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row, record = scores_ptr + number * stride, records_ptr + 8 * number
    settings, place = (record + 4).to(tl.pointer_type(tl.float32)), tl.load(record + 7)
    mask_ptr, masked = masks_ptr + tl.maximum(place, 0) * ((VOCABULARY + 31) // 32), place >= 0
    best, best_ids = tl.full([BLOCK], _LOWEST, tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCABULARY, BLOCK):
        scores = _allowed(row, mask_ptr, masked, first + lanes, VOCABULARY)
        better = scores > best  # never of a NaN
        best, best_ids = tl.where(better, scores, best), tl.where(better, first + lanes, best_ids)
    top, picked = tl.max(best), _first_of_best(best, best_ids)

    temperature, floor, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    top_k, drawing = tl.load(record + 3), temperature > 0
    least, refused = tl.full([], _LOWEST, tl.float32), tl.full([], _LOWEST, tl.float32)
    if drawing & (top_k > 0):
        least = _kth_best(row, mask_ptr, masked, top_k, best, VOCABULARY, BLOCK)
    seed = tl.load(record.to(tl.pointer_type(tl.uint64)))
    key = _mix(_mix(seed + _STEP) + tl.load(record + 2).to(tl.uint64) * _STEP)
    while drawing:
        best = tl.full([BLOCK], _LOWEST, tl.float32)
        for first in range(0, VOCABULARY, BLOCK):
            ids = first + lanes
            scores = _allowed(row, mask_ptr, masked, ids, VOCABULARY)
            scaled = (scores - top) / temperature
            noisy = scaled + _gumbel(key, ids)
            better = (noisy > best) & (scaled >= floor) & ~(scores < least) & (scores > refused)
            best, best_ids = tl.where(better, noisy, best), tl.where(better, ids, best_ids)
        picked = _first_of_best(best, best_ids)
        refused, drawing = tl.load(row + picked), (top_p < 1) & (tl.max(best) > _LOWEST)
        if drawing:
            drawing = _is_past_top_p(
                row, mask_ptr, masked, refused, top, temperature, least, top_k, top_p,
                VOCABULARY, BLOCK,
            )  # fmt: skip
    tl.store(out_ptr + number, picked)


def pick_tokens(scores: Tensor, rules: Rules) -> Tensor:
    rows, vocabulary = scores.shape
    out = scores.new_empty(rows, dtype=torch.int64)
    masks = rules.masks if len(rules.masks) else rules.records  # an empty tensor has no address
    _pick[(rows,)](
        scores, rules.records, masks, out, scores.stride(0), vocabulary,
        BLOCK=min(4096, triton.next_power_of_2(vocabulary)), num_warps=16,
    )  # fmt: skip
    return out
