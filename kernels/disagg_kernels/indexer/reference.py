"""The indexer in plain PyTorch."""

import torch
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.indexer import LEAST_QUERY, Pooling, Selection, hadamard
from disagg_kernels.packing import SHRINK, ScaleFormat, quantized
from disagg_kernels.paging import read_range, rows_at

QUERY_TILE = 128  # bounds the scores


def index_cache_write(
    keys: Tensor,
    pooling: Pooling | None,
    cache: Tensor,
    sequences: Sequences,
    key_scales: Tensor | None,
    scale_format: ScaleFormat | None,
    rotate: bool,
) -> None:
    slots, kept = sequences.slots.tolist(), sequences.kept.tolist()
    for n, tokens in sequences.spans():
        if slots[n] < 0:
            continue
        finished, first = keys[tokens], sequences.cached[n]
        if pooling:
            pool, pending = len(pooling.bias), pooling.pending[slots[n]]
            first, waiting = divmod(first, pool)
            new = torch.stack([keys[tokens], pooling.logits[tokens]])
            members = torch.cat([pending[:, :waiting], new], 1)
            whole = members.shape[1] // pool
            pools = members[:, : whole * pool].unflatten(1, (whole, pool)).float()
            finished = ((pools[1] + pooling.bias).softmax(1) * pools[0]).sum(1).to(keys.dtype)
            committed = waiting + kept[n]
            pending[:, : committed % pool] = members[:, committed // pool * pool : committed]
        entries = torch.arange(first, first + len(finished), device=keys.device)
        rows = rows_at(sequences.page_table[n, None], entries[None], cache.shape[1])
        if rotate:
            finished = finished.float() @ hadamard(keys.shape[1], torch.float32, keys.device)
        if key_scales is not None and scale_format:
            finished, key_scales.flatten()[rows[0]] = quantized(finished, scale_format)
        cache.view(finished.dtype).flatten(0, 1)[rows[0]] = finished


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
    selection.rows.fill_(-1)
    if key_scales is not None:
        q, head_weights = rounded_queries(q, head_weights, cache.dtype)
    for n, tokens in sequences.spans():
        pages, end = sequences.page_table[n], sequences.cached[n] + sequences.lengths[n]
        keys = read_range(cache.view(torch.uint8), pages, 0, end // pool).view(cache.dtype).float()
        for first in range(tokens.start, tokens.stop, QUERY_TILE):
            tile = slice(first, min(first + QUERY_TILE, tokens.stop))
            scores = (head_weights[tile, None].float() @ (q[tile].float() @ keys.T).relu())[:, 0]
            if key_scales is not None:
                scores *= read_range(key_scales, pages, 0, end // pool)
            chosen = _choose(scores, sequences.positions[tile, None] + 1, end, top_k, pool)
            counts = chosen.sum(1)
            order = chosen.byte().argsort(dim=1, descending=True, stable=True)
            order = order[:, : selection.rows.shape[1]]
            positions = torch.where(chosen.gather(1, order), order, -1)
            rows = rows_at(pages.expand(len(order), -1), positions, cache.shape[1] * pool)
            selection.rows[tile, : rows.shape[1]] = rows
            selection.counts[tile] = counts


def rounded_queries(q: Tensor, head_weights: Tensor, e4m3: torch.dtype) -> tuple[Tensor, Tensor]:
    """q in 8 bits, and fp32 weights that carry its scales."""
    largest = q.abs().amax(2).float().clamp_min(LEAST_QUERY)
    scales = (largest.view(torch.int32) & 0x7F800000).view(torch.float32) * (SHRINK[e4m3] / 128)
    return (q / scales[..., None]).to(e4m3), head_weights * scales


def _choose(scores: Tensor, seen: Tensor, end: int, top_k: int, pool: int) -> Tensor:
    """[queries, end] mask of the positions to attend to, for queries that see `seen` tokens."""
    finished = torch.arange(scores.shape[1], device=scores.device) < seen // pool
    scores = scores.masked_fill(~finished | scores.isnan(), -torch.inf)
    best = scores.argsort(dim=1, descending=True, stable=True)[:, : top_k // pool]
    winners = torch.zeros_like(finished).scatter_(1, best, True) & finished
    positions = torch.arange(end, device=scores.device)
    chosen = (positions >= seen // pool * pool) & (positions < seen)
    chosen[:, : scores.shape[1] * pool] |= winners.repeat_interleave(pool, 1)
    return chosen
