"""Indexer scores and exact top-k in Triton.

A query that sees no more pools than it may keep is not scored at all.
"""

import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels import indexer
from disagg_kernels.batch import Sequences
from disagg_kernels.indexer import Selection
from disagg_kernels.indexer.slabs import ROW_MULTIPLE, slabs
from disagg_kernels.triton_common import cdiv, dot, dot_width, load_tile, multiprocessors
from disagg_kernels.triton_packing import e4m3, own_scale

LEAST_QUERY = tl.constexpr(indexer.LEAST_QUERY)
BLOCK_KEYS, LEAST_KEYS, BLOCK_SELECT = 64, ROW_MULTIPLE, 1024
PROGRAMS_EACH = 32  # for each multiprocessor, whatever the contexts' lengths
PREFILL_COLUMNS = 128  # queries x heads in a tile


@triton.jit(do_not_specialize=["first", "end", "scratch_first", "table_stride"])
def _score(
    q_ptr, weights_ptr, cache_ptr, scales_ptr, table_ptr, owners_ptr, positions_ptr, scores_ptr,
    first, end, scratch_first, table_stride, scores_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, POOL: tl.constexpr, PER_PAGE: tl.constexpr,
    KEEP: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr, LEAST_SPAN: tl.constexpr,
):  # fmt: skip
    """Writes the indexer's scores.

    Tokens [first, end), BLOCK_Q at a time; those of one block belong to one sequence.
    """
    top = first + tl.program_id(0) * BLOCK_Q
    visible = (tl.load(positions_ptr + tl.minimum(top + BLOCK_Q, end) - 1) + 1) // POOL
    span = tl.maximum(tl.cdiv(visible, tl.num_programs(1) * BLOCK_N) * BLOCK_N, LEAST_SPAN)
    if visible <= KEEP or tl.program_id(1) * span >= visible:
        return
    columns = tl.arange(0, BLOCK_Q * BLOCK_H)
    live = (top + columns // BLOCK_H < end) & (columns % BLOCK_H < HEADS)
    places = (top + columns // BLOCK_H).to(tl.int64) * HEADS + columns % BLOCK_H
    q = load_tile(q_ptr + places * DIM, live, DIM, BLOCK_D)
    weights = tl.load(weights_ptr + places, live, other=0.0).to(tl.float32)
    if scales_ptr is not None:
        largest = tl.maximum(tl.max(tl.abs(q.to(tl.float32)), 1), LEAST_QUERY)
        power = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        E4M3: tl.constexpr = cache_ptr.dtype.element_ty
        power = own_scale(power, E4M3)
        q = e4m3(q.to(tl.float32), power[:, None] / 128, E4M3).to(tl.float16)
        weights *= power / 128
    table_ptr += tl.load(owners_ptr + top) * table_stride
    tokens = top + tl.arange(0, BLOCK_Q)[None, :]
    out_ptrs = scores_ptr + (tokens - scratch_first).to(tl.int64) * scores_stride
    stop = tl.minimum((tl.program_id(1) + 1) * span, visible)
    for base in range(tl.program_id(1) * span, stop, BLOCK_N):
        entries = base + tl.arange(0, BLOCK_N)
        pages = tl.load(table_ptr + entries // PER_PAGE, entries < stop, other=0).to(tl.int64)
        rows = pages * PER_PAGE + entries % PER_PAGE
        keys = load_tile(cache_ptr + rows * DIM, entries < stop, DIM, BLOCK_D)
        products = dot(keys.to(q.dtype), tl.trans(q))
        weighted = tl.where(products < 0, 0.0, products) * weights[None, :]  # keeps NaN
        scores = tl.sum(tl.reshape(weighted, (BLOCK_N, BLOCK_Q, BLOCK_H)), 2)
        if scales_ptr is not None:
            scores *= tl.load(scales_ptr + rows, entries < stop, other=0.0)[:, None]
        tl.store(out_ptrs + entries[:, None], scores, (entries < stop)[:, None] & (tokens < end))


@triton.jit
def _ranks(scores_ptr, entries, scored):
    """Unsigned integers in the order of the scores; 0, below them all, past `scored`."""
    scores = tl.load(scores_ptr + entries, entries < scored, other=0.0)
    scores = tl.where(scores != scores, float("-inf"), tl.where(scores == 0, 0.0, scores))
    bits = scores.to(tl.int32, bitcast=True)
    ranks = (bits ^ (bits >> 31 | -0x80000000)).to(tl.uint32, bitcast=True)
    return tl.where(entries < scored, ranks, 0)


@triton.jit
def _count_from(scores_ptr, scored, low, step, BLOCK: tl.constexpr):
    """How many ranks reach low + step, low + 2 step and low + 3 step."""
    one = tl.zeros((BLOCK,), tl.int32)
    two, three = one, one
    for base in range(0, scored, BLOCK):
        ranks = _ranks(scores_ptr, base + tl.arange(0, BLOCK), scored)
        one += (ranks >= low + step).to(tl.int32)
        two += (ranks >= low + 2 * step).to(tl.int32)
        three += (ranks >= low + 3 * step).to(tl.int32)
    return tl.sum(one), tl.sum(two), tl.sum(three)


@triton.jit(do_not_specialize=["first", "table_stride"])
def _select(
    scores_ptr, table_ptr, owners_ptr, positions_ptr, rows_ptr, counts_ptr,
    first, table_stride, scores_stride,
    POOL: tl.constexpr, PER_PAGE: tl.constexpr, KEEP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = KEEP * POOL + POOL - 1
    token = (first + tl.program_id(0)).to(tl.int64)
    scores_ptr += tl.program_id(0).to(tl.int64) * scores_stride
    table_ptr += tl.load(owners_ptr + token) * table_stride
    rows_ptr += token * WIDTH
    seen = tl.load(positions_ptr + token) + 1
    visible = seen // POOL
    scored = tl.where(visible > KEEP, visible, 0)

    # Find the KEEP-th largest rank two bits at a time, and how many lie above it.
    cut, above = tl.zeros((), tl.uint32), 0
    step = tl.full((), 1 << 30, tl.uint32)
    for _ in range(tl.where(scored > 0, 16, 0)):
        one, two, three = _count_from(scores_ptr, scored, cut, step, BLOCK)
        digit = (one >= KEEP).to(tl.uint32) + (two >= KEEP) + (three >= KEEP)
        above = tl.where(digit == 0, one, tl.where(digit == 1, two, above))
        above = tl.where(digit == 2, three, above)
        cut += digit * step
        step >>= 2

    members = tl.arange(0, POOL)
    written, ties = 0, 0
    for base in range(0, visible, BLOCK):
        entries = base + tl.arange(0, BLOCK)
        ranks = _ranks(scores_ptr, entries, scored)
        tied = ((ranks == cut) & (entries < visible)).to(tl.int32)
        chosen = (ranks > cut) | ((tied != 0) & (ties + tl.cumsum(tied, 0) <= KEEP - above))
        places = (written + tl.cumsum(chosen.to(tl.int32), 0) - 1) * POOL
        pages = tl.load(table_ptr + entries // PER_PAGE, chosen, other=0)
        rows = (pages * PER_PAGE + entries % PER_PAGE) * POOL
        tl.store(rows_ptr + places[:, None] + members, rows[:, None] + members, chosen[:, None])
        written += tl.sum(chosen.to(tl.int32))
        ties += tl.sum(tied)

    tail = seen % POOL
    page = tl.load(table_ptr + visible // PER_PAGE, tail > 0, other=0)
    tail_rows = (page * PER_PAGE + visible % PER_PAGE) * POOL + members
    tl.store(rows_ptr + written * POOL + members, tail_rows, members < tail)
    count = written * POOL + tail
    tl.store(counts_ptr + token, count)
    for base in range(count, WIDTH, BLOCK):
        unused = base + tl.arange(0, BLOCK)
        tl.store(rows_ptr + unused, -1, unused < WIDTH)


def index_select(
    q: Tensor,
    head_weights: Tensor,
    cache: Tensor,
    key_scales: Tensor | None,
    sequences: Sequences,
    top_k: int,
    pool: int,
    selection: Selection,
) -> None:
    _, heads, dim = q.shape
    table, per_page, keep = sequences.page_table, cache.shape[1], top_k // pool
    lookup = table, sequences.owners, sequences.positions
    block_h = dot_width(heads)
    for tokens, scores, runs, shared in slabs(sequences, per_page, pool, keep):
        block_q, width = max(1, PREFILL_COLUMNS // block_h) if shared else 1, scores.shape[1]
        for run in runs:
            blocks = cdiv(len(run), block_q)
            spans = cdiv(PROGRAMS_EACH * multiprocessors(q.device), blocks)
            _score[(blocks, min(spans, width // LEAST_KEYS))](
                q, head_weights, cache, key_scales, *lookup, scores, run.start, run.stop,
                tokens.start, table.stride(0), width, heads, dim, pool, per_page, keep, block_q,
                block_h, dot_width(dim), BLOCK_KEYS, LEAST_KEYS,
                num_stages=1 if q.element_size() > 2 else 3,
            )  # fmt: skip
        _select[(len(tokens),)](
            scores, *lookup, *selection, tokens.start, table.stride(0), width,
            pool, per_page, keep, BLOCK_SELECT,
        )  # fmt: skip
