"""Log-probabilities in Triton, in two launches, with no sort.

The first gives each slice of a row its best logit and its sum of exponentials. The second takes the
alternatives one at a time, each from the slice that has the best logit left.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.sampling import IN_OUTPUT
from disagg_kernels.sampling.triton import first_of_best
from disagg_kernels.sampling.triton_penalties import penalties_of
from disagg_kernels.triton_common import cdiv, next_power_of_2
from disagg_kernels.triton_pdl import pdl_wait, with_pdl

SLICE = 2048
_IN_OUTPUT, _INFINITY = tl.constexpr(IN_OUTPUT), tl.constexpr(float("inf"))


@with_pdl
@triton.jit
def _sum_slices(logits_ptr, tops_ptr, totals_ptr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    pdl_wait()
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + row * VOCABULARY + ids, ids < VOCABULARY, other=-_INFINITY)
    top, finite = tl.max(logits), (tl.abs(logits) < _INFINITY) | (ids >= VOCABULARY)
    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(tops_ptr + at, top)
    tl.store(totals_ptr + at, tl.sum(tl.where(finite, tl.exp(logits - top), float("nan"))))


@triton.jit
def _after(logits, ids, logit, token):
    """The logits that rank behind this one. Of equals, the lowest id is first."""
    return tl.where((logits < logit) | ((logits == logit) & (ids > token)), logits, -_INFINITY)


@triton.jit
def _list(out, token, logprob):
    tl.store(out, token.to(tl.int32))
    tl.store(out + 1, logprob.to(tl.int32, bitcast=True))


@with_pdl
@triton.jit(do_not_specialize=["most"])
def _record(
    logits_ptr, ids_ptr, options_ptr, marks_ptr, tops_ptr, totals_ptr, out_ptr, most,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pdl_wait()
    SLICES: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    number, slices = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(SLICES))
    row, at, real = logits_ptr + number * VOCABULARY, number * SLICES + slices, slices < SLICES
    tops = tl.load(tops_ptr + at, real, other=-_INFINITY)
    top = tl.max(tops)
    log_total = tl.log(tl.sum(tl.load(totals_ptr + at, real, other=0.0) * tl.exp(tops - top)))
    option, out, drawn = options_ptr + 8 * number, out_ptr + 2 * number, tl.load(ids_ptr + number)
    _list(out, drawn, tl.load(row + drawn) - top - log_total)
    _, _, _, penalised = penalties_of(option)
    if penalised:
        mark = marks_ptr + tl.load(option).to(tl.int64) * VOCABULARY + drawn
        tl.store(mark, tl.load(mark) + _IN_OUTPUT)

    logit, token = tl.full([], _INFINITY, tl.float32), tl.full([], 0, tl.int32)
    listed, wanted = tl.full([], 0, tl.int32), tl.minimum(tl.load(option + 6), most)
    while listed < wanted:
        _, best = first_of_best(tops, slices)
        ids = best * BLOCK + tl.arange(0, BLOCK)
        logits = tl.load(row + ids, ids < VOCABULARY, other=-_INFINITY)
        logit, token = first_of_best(_after(logits, ids, logit, token), ids)
        tops = tl.where(slices == best, tl.max(_after(logits, ids, logit, token)), tops)
        listed += 1
        _list(out + 2 * listed * tl.num_programs(0), token, logit - top - log_total)


def record_tokens(logits: Tensor, ids: Tensor, options: Tensor, marks: Tensor, most: int) -> Tensor:
    rows, vocabulary = logits.shape
    block = min(SLICE, next_power_of_2(vocabulary))
    slices = cdiv(vocabulary, block)
    sums = logits.new_empty(rows, slices), logits.new_empty(rows, slices)
    out = logits.new_empty(1 + most, rows, 2, dtype=torch.int32)
    _sum_slices[(rows, slices)](logits, *sums, vocabulary, block, num_warps=8)
    _record[(rows,)](logits, ids, options, marks, *sums, out, most, vocabulary, block, num_warps=4)
    return out
