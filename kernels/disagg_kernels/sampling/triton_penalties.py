"""Logit bias and penalties in Triton. A row that has neither is only copied."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.sampling import BARRED, IN_OUTPUT, STOPS, SlotTables
from disagg_kernels.triton_common import cdiv, next_power_of_2
from disagg_kernels.triton_pdl import pdl_wait, with_pdl

SLICE = 2048
_BARRED, _IN_OUTPUT, _STOPS = map(tl.constexpr, (BARRED, IN_OUTPUT, STOPS))


@triton.jit
def penalties_of(option):
    """Repetition, presence and frequency, and whether the row has any of them."""
    repetition = tl.load(option + 3).to(tl.float32, bitcast=True)
    presence = tl.load(option + 4).to(tl.float32, bitcast=True)
    frequency = tl.load(option + 5).to(tl.float32, bitcast=True)
    return repetition, presence, frequency, (repetition != 1) | (presence != 0) | (frequency != 0)


@triton.jit
def _adjusted(scores, option, marks_ptr, real):
    repetition, presence, frequency, penalised = penalties_of(option)
    bars_stops = tl.load(option + 2) != 0
    if penalised | bars_stops:
        marks = tl.load(marks_ptr, real, other=0)
        scores = tl.where(bars_stops & (marks & _STOPS != 0), _BARRED, scores)
        if penalised:
            discouraged = tl.where(scores > 0, scores / repetition, scores * repetition)
            scores = tl.where((marks | _STOPS) != _STOPS, discouraged, scores)
            counts = marks // _IN_OUTPUT
            scores = scores - tl.where(counts > 0, presence, 0.0) - frequency * counts
            scores = tl.minimum(tl.maximum(scores, _BARRED), -_BARRED)
    return scores


@with_pdl
@triton.jit(do_not_specialize=["most_biases"])
def _adjust(
    logits_ptr, options_ptr, marks_ptr, biases_ptr, out_ptr, most_biases,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pdl_wait()
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    option, ids = options_ptr + 8 * row, tl.program_id(1) * BLOCK + lanes
    slot, count, real = tl.load(option).to(tl.int64), tl.load(option + 1), ids < VOCABULARY
    logits, out = logits_ptr + row * VOCABULARY, out_ptr + row * VOCABULARY
    marks = marks_ptr + slot * VOCABULARY
    tl.store(out + ids, _adjusted(tl.load(logits + ids, real), option, marks + ids, real), real)

    # The few tokens of this slice that have a bias are written again, by other threads.
    done = tl.full([], 0, tl.int32)
    while done < count:
        tl.debug_barrier()
        entries = biases_ptr + 2 * (slot * most_biases + done + lanes)
        biased = tl.load(entries, done + lanes < count, other=0)
        own = (done + lanes < count) & (biased // BLOCK == tl.program_id(1))
        biases = tl.load(entries + 1, own, other=0).to(tl.float32, bitcast=True)
        scores = tl.load(logits + biased, own, other=0.0) + biases
        tl.store(out + biased, _adjusted(scores, option, marks + biased, own), own)
        done += BLOCK


def adjust_logits(logits: Tensor, options: Tensor, tables: SlotTables) -> Tensor:
    (rows, vocabulary), out = logits.shape, torch.empty_like(logits)
    block = min(SLICE, next_power_of_2(vocabulary))
    _adjust[(rows, cdiv(vocabulary, block))](
        logits, options, *tables, out, tables.biases.shape[1], vocabulary, block, num_warps=8
    )
    return out
