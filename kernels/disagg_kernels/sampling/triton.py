"""Token sampling in Triton, in two launches, with no sort.

The first draws a winner from each slice of a row. The second takes the best winner, and if the
rules bar it, draws again within its slice alone. Top-k searches for its last score. Top-p tests the
token that was drawn, and if that lies outside, bars all that are no better. The noise stays the
same, so the result is the token that a draw within the rules would have given.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.sampling import Rules, noise
from disagg_kernels.triton_common import cdiv, next_power_of_2, ordered
from disagg_kernels.triton_pdl import pdl_wait, with_pdl

_STEP, _FIRST, _SECOND = map(tl.constexpr, noise.SPLITMIX)
SLICE = 4096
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
def first_of_best(values, ids):
    """The largest value, which a NaN never is, and its lowest id."""
    values = tl.where(values == values, values, _LOWEST)
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, 1 << 30))


@triton.jit
def _kth_of(ranks, k):
    low = tl.full([], -(1 << 31), tl.int64)
    for bit in range(32):
        pivot = low + (tl.full([], 1 << 31, tl.int64) >> bit)
        low = tl.where(tl.sum((ranks >= pivot.to(tl.int32)).to(tl.int32)) >= k, pivot, low)
    return low


@triton.jit
def _kth_best(row, mask_ptr, masked, k, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """A score that the best k reach, and no others but ties. Few of the best k share a lane, so the
    lanes' best bound it closely. Each further pass narrows the bounds by four."""
    best = tl.full([BLOCK], _LOWEST, tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        scores = _allowed(row, mask_ptr, masked, first + tl.arange(0, BLOCK), VOCABULARY)
        best = tl.where(scores > best, scores, best)
    leaders = ordered(best.to(tl.int32, bitcast=True))
    low, high = _kth_of(leaders, k), tl.max(leaders).to(tl.int64)
    quarter, reached = tl.full([], 0, tl.int64), -1  # the first pass counts those that reach `low`
    while (low < high) & (reached != k):
        ones, twos = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
        threes = tl.zeros([BLOCK], tl.int32)
        one, two = (low + quarter).to(tl.int32), tl.minimum(low + 2 * quarter, high).to(tl.int32)
        three = tl.minimum(low + 3 * quarter, high).to(tl.int32)
        for first in range(0, VOCABULARY, BLOCK):
            scores = _allowed(row, mask_ptr, masked, first + tl.arange(0, BLOCK), VOCABULARY)
            ranks = ordered(scores.to(tl.int32, bitcast=True))
            ones, twos = ones + (ranks >= one), twos + (ranks >= two)
            threes += ranks >= three
        low, high, reached = _narrowed(low, high, reached, one, tl.sum(ones), k)
        low, high, reached = _narrowed(low, high, reached, two, tl.sum(twos), k)
        low, high, reached = _narrowed(low, high, reached, three, tl.sum(threes), k)
        if (quarter == 0) & (reached > k) & (reached < 2 * k) & (k <= BLOCK):
            high = tl.minimum(high, _kth_of(leaders, 2 * k - reached))
        quarter = (high - low + 3) // 4
    return ordered(low.to(tl.int32)).to(tl.float32, bitcast=True)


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
    for first in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=2):
        scores = _allowed(row, mask_ptr, masked, first + tl.arange(0, BLOCK), VOCABULARY)
        shares = tl.where(scores < least, 0.0, tl.exp((scores - top) / temperature))
        above, total = above + tl.where(scores > score, shares, 0.0), total + shares
        counts += scores >= least
    spare = tl.where(top_k > 0, tl.sum(counts) - top_k, 0)  # which tie with the kth
    mass = tl.sum(total) - tl.where(spare > 0, spare * tl.exp((least - top) / temperature), 0.0)
    return tl.sum(above) >= top_p * mass


@triton.jit
def _rules(records_ptr, masks_ptr, VOCABULARY: tl.constexpr):
    """This row's record, its mask and whether it has one, its temperature and its key for noise."""
    record = records_ptr + 8 * tl.program_id(0).to(tl.int64)
    place, temperature = tl.load(record + 7), tl.load(record + 4).to(tl.float32, bitcast=True)
    mask_ptr = masks_ptr + tl.maximum(place, 0) * ((VOCABULARY + 31) // 32)
    seed = tl.load(record.to(tl.pointer_type(tl.uint64)))
    key = _mix(_mix(seed + _STEP) + tl.load(record + 2).to(tl.uint64) * _STEP)
    return record, mask_ptr, place >= 0, temperature, key


@triton.jit
def _within(scores, top, temperature, floor, least, refused):
    return ((scores - top) / temperature >= floor) & (scores >= least) & (scores > refused)


@with_pdl
@triton.jit(do_not_specialize=["stride"])
def _draw_slices(
    scores_ptr, records_ptr, masks_ptr, tops_ptr, draws_ptr, winners_ptr, stride,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A slice's best score, its winner, and that one's noisy score relative to the best."""
    pdl_wait()
    _, mask_ptr, masked, temperature, key = _rules(records_ptr, masks_ptr, VOCABULARY)
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scores = _allowed(scores_ptr + row * stride, mask_ptr, masked, ids, VOCABULARY)
    top, winner = first_of_best(scores, ids)
    drawn = top
    if temperature > 0:
        drawn, winner = first_of_best((scores - top) / temperature + _gumbel(key, ids), ids)
    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(tops_ptr + at, top)
    tl.store(draws_ptr + at, drawn)
    tl.store(winners_ptr + at, winner)


@with_pdl
@triton.jit(do_not_specialize=["stride"])
def _pick(
    scores_ptr, records_ptr, masks_ptr, tops_ptr, draws_ptr, winners_ptr, out_ptr, stride,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pdl_wait()
    SLICES: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    record, mask_ptr, masked, temperature, key = _rules(records_ptr, masks_ptr, VOCABULARY)
    number, slices = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(SLICES))
    row, at, real = scores_ptr + number * stride, number * SLICES + slices, slices < SLICES
    tops = tl.load(tops_ptr + at, real, other=_LOWEST)
    winners = tl.load(winners_ptr + at, real, other=0)
    top, picked = first_of_best(tops, winners)

    top_k, drawing = tl.load(record + 3), temperature > 0
    floor = tl.load(record + 5).to(tl.float32, bitcast=True)
    top_p = tl.load(record + 6).to(tl.float32, bitcast=True)
    least, refused = tl.full([], _LOWEST, tl.float32), tl.full([], _LOWEST, tl.float32)
    if drawing & (top_k > 0):
        least = _kth_best(row, mask_ptr, masked, top_k, VOCABULARY, BLOCK)
    draws = tl.load(draws_ptr + at, real, other=_LOWEST)
    draws += (tops - top) / tl.where(drawing, temperature, 1.0)
    while drawing:
        draws = tl.where(_within(tops, top, temperature, floor, least, refused), draws, _LOWEST)
        drawn, winner = first_of_best(draws, winners)
        score = tl.load(row + winner)
        if drawn == _LOWEST:  # the row has no finite best score
            drawing = drawn > _LOWEST
        elif _within(score, top, temperature, floor, least, refused):
            picked, refused, drawing = winner, score, (top_p < 1) & (score < top)
            if drawing:
                drawing = _is_past_top_p(
                    row, mask_ptr, masked, score, top, temperature, least, top_k, top_p,
                    VOCABULARY, BLOCK,
                )  # fmt: skip
        else:
            ids, own = winner // BLOCK * BLOCK + tl.arange(0, BLOCK), slices == winner // BLOCK
            scores = _allowed(row, mask_ptr, masked, ids, VOCABULARY)
            noisy = (scores - top) / temperature + _gumbel(key, ids)
            within = _within(scores, top, temperature, floor, least, refused)
            drawn, winner = first_of_best(tl.where(within, noisy, _LOWEST), ids)
            draws, winners = tl.where(own, drawn, draws), tl.where(own, winner, winners)
    tl.store(out_ptr + number, picked)


def pick_tokens(scores: Tensor, rules: Rules) -> Tensor:
    rows, vocabulary = scores.shape
    block = min(SLICE, next_power_of_2(vocabulary))
    slices, out = cdiv(vocabulary, block), scores.new_empty(rows, dtype=torch.int64)
    tops, draws = scores.new_empty(rows, slices), scores.new_empty(rows, slices)
    masks = rules.masks if len(rules.masks) else rules.records  # an empty tensor has no address
    both = scores, rules.records, masks, tops, draws, rules.records.new_empty(rows, slices)
    _draw_slices[(rows, slices)](*both, scores.stride(0), vocabulary, block, num_warps=16)
    _pick[(rows,)](*both, out, scores.stride(0), vocabulary, block, num_warps=16)
    return out
