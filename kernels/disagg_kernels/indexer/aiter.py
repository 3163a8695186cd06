"""Indexer scores and top-k on AITER, over gathered keys."""

import aiter
import torch
from aiter.ops.triton.attention.fp8_mqa_logits import fp8_mqa_logits
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.indexer import Selection, triton_select
from disagg_kernels.indexer.reference import rounded_queries
from disagg_kernels.indexer.slabs import SCRATCH_SCORES, SHORT_SPAN
from disagg_kernels.packing import ScaleFormat
from disagg_kernels.paging import read_range, rows_at

# Gathering takes lengths from the host, which a graph cannot, and AITER's paged kernel needs keys
# and scales in one pool.
CAVEAT = f"triton serves decoding, and steps with no chunk over {SHORT_SPAN} tokens"


def obstacle(heads: int, head_dim: int, scales: ScaleFormat | None) -> str | None:
    if not scales:
        return "it needs an 8-bit cache"
    if head_dim != 128 or heads not in (32, 64, 128):
        return "it needs 32, 64 or 128 heads of 128"
    return None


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
    if max(sequences.lengths) <= SHORT_SPAN:
        return triton_select.index_select(
            q, head_weights, cache, key_scales, sequences, top_k, pool, selection
        )
    assert key_scales is not None
    q, weights = rounded_queries(q, head_weights, cache.dtype)
    seen, keep = sequences.positions + 1, top_k // pool
    # A query that sees no more pools than it may keep has them all.
    best = torch.arange(keep, dtype=torch.int32, device=q.device).repeat(len(q), 1)
    for n, tokens in sequences.spans():
        pages, end = sequences.page_table[n], (sequences.cached[n] + sequences.lengths[n]) // pool
        if end <= keep:
            continue
        keys = read_range(cache.view(torch.uint8), pages, 0, end).view(cache.dtype)
        scales, height = read_range(key_scales, pages, 0, end), max(1, SCRATCH_SCORES // end)
        for first in range(tokens.start, tokens.stop, height):
            slab = slice(first, min(first + height, tokens.stop))
            _choose(q[slab], weights[slab], keys, scales, seen[slab] // pool, best[slab])
    _write_rows(best, seen, sequences, pool, selection)


def _choose(
    q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor, visible: Tensor, best: Tensor
) -> None:
    """Fills `best` in ascending order, the lower entry winning a tie."""
    zeros = torch.zeros_like(visible)
    scores = fp8_mqa_logits(
        Q=q, KV=keys, kv_scales=scales, weights=weights, cu_starts=zeros, cu_ends=visible,
        clean_logits=False,
    )  # fmt: skip
    # Its top-k ranks bits, which would put NaN first, and minus zero below zero.
    scores.nan_to_num_(-torch.inf, torch.inf, -torch.inf).add_(0.0)
    aiter.top_k_per_row_prefill(
        logits=scores, rowStarts=zeros, rowEnds=visible, indices=best, values=None,
        numRows=len(q), stride0=scores.stride(0), stride1=1, k=best.shape[1], stable=True,
    )  # fmt: skip


def _write_rows(
    best: Tensor, seen: Tensor, sequences: Sequences, pool: int, selection: Selection
) -> None:
    """The tokens of the best pools, and then those of the unfinished one."""
    keep, tail = best.shape[1], seen[:, None] % pool
    places = torch.arange(selection.rows.shape[1], device=best.device)
    in_pools = (seen[:, None] // pool).clamp_max(keep) * pool
    pooled = best[:, (places // pool).clamp_max(keep - 1)] * pool + places % pool
    positions = torch.where(places < in_pools, pooled, seen[:, None] - tail + places - in_pools)
    positions.masked_fill_(places >= in_pools + tail, -1)
    for n, tokens in sequences.spans():
        table = sequences.page_table[n].expand(sequences.lengths[n], -1)
        selection.rows[tokens] = rows_at(table, positions[tokens], sequences.page_size)
    selection.counts.copy_((in_pools + tail)[:, 0])
