"""MLA in plain PyTorch."""

import torch
from torch import Tensor

from disagg_kernels.attention.keys import Keys
from disagg_kernels.attention.reference import attend_pasts, causal_attention
from disagg_kernels.batch import Sequences
from disagg_kernels.indexer import Selection
from disagg_kernels.packing import shared_width, unpacked
from disagg_kernels.paging import read_range

GATHERED_VALUES = 1 << 24  # bounds the rows that sparse attention holds at once


def dense_mla_prefill(
    q: Tensor, cache: Tensor, expansion: Tensor, sequences: Sequences, scale: float
) -> Tensor:
    heads, expanded, rank = expansion.shape
    nope = q.shape[2] - shared_width(cache, rank)
    out = q.new_empty(len(q), heads, expanded - nope)
    for n, tokens in sequences.spans():
        end = sequences.cached[n] + sequences.lengths[n]
        records = unpacked(read_range(cache, sequences.page_table[n], 0, end), rank, q.dtype)
        keys_values = torch.einsum("sr,hdr->shd", records[:, :rank], expansion)
        shared = records[:, None, rank:].expand(-1, heads, -1)
        keys = torch.cat([keys_values[..., :nope], shared], -1)
        out[tokens] = causal_attention(q[tokens], keys, keys_values[..., nope:], scale)
    return out


def dense_mla_decode(
    q_latent: Tensor,
    q_shared: Tensor,
    cache: Tensor,
    sequences: Sequences,
    scale: float,
    out: Tensor,
) -> None:
    q, rank = torch.cat([q_latent, q_shared], -1), out.shape[2]

    def read_rows(rows: Tensor) -> Keys:
        records = unpacked(cache.flatten(0, 1).index_select(0, rows), rank, q.dtype)[:, None]
        return Keys(records, records[..., :rank])

    attend_pasts(q, read_rows, sequences, scale, out)


def sparse_mla(
    q_latent: Tensor,
    q_shared: Tensor,
    cache: Tensor,
    selection: Selection,
    scale: float,
    out: Tensor,
    prefill: Sequences | None,
) -> None:
    q = torch.cat([q_latent, q_shared], -1)
    rows = selection.rows[:, : max(1, int(selection.counts.max()))]
    valid = (rows >= 0) & (torch.arange(rows.shape[1], device=q.device) < selection.counts[:, None])
    step = max(1, GATHERED_VALUES // (rows.shape[1] * cache.shape[2]))
    for tile in (slice(first, first + step) for first in range(0, len(q), step)):
        hidden = ~valid[tile]
        records = cache.flatten(0, 1)[rows[tile].masked_fill(hidden, 0)]
        records = unpacked(records, out.shape[2], torch.float32).masked_fill_(hidden[..., None], 0)
        scores = (q[tile].float() @ records.mT * scale).masked_fill_(hidden[:, None], -1e30)
        out[tile] = scores.softmax(-1) @ records[..., : out.shape[2]]


def expand_latents(latents: Tensor, weights: Tensor) -> Tensor:
    out = latents.new_empty(len(latents), *weights.shape[:2])
    torch.bmm(latents.transpose(0, 1), weights.mT, out=out.transpose(0, 1))
    return out
