"""Sparse MLA with AITER's Triton kernel."""

import torch
from aiter.ops.triton.attention.unified_attention_sparse_mla import unified_attention_sparse_mla
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.indexer import Selection
from disagg_kernels.packing import ScaleFormat

HEAD_TILE = 16  # with fewer heads it writes nothing, and raises nothing
# It takes a page for its tile of keys. Rows are physical, so the pool can be shown as small pages.
KEY_TILE = 16


def obstacle(
    dtype: torch.dtype, heads: int, rank: int, shared: int, scales: ScaleFormat | None
) -> str | None:
    if scales:
        return "it cannot read a packed cache"
    if heads % HEAD_TILE:
        return f"it needs a multiple of {HEAD_TILE} heads"
    if dtype.itemsize != 2 or any(n < 16 or n.bit_count() != 1 for n in (rank, shared)):
        return (
            "it needs a 16-bit dtype, and a latent and a shared key that are powers of two from 16"
        )
    return None


def sparse_mla(
    q_latent: Tensor,
    q_shared: Tensor,
    cache: Tensor,
    selection: Selection,
    scale: float,
    out: Tensor,
    prefill: Sequences | None,
) -> None:
    (tokens, _, rank), width = out.shape, selection.rows.shape[1]
    unread = torch.arange(width, device=out.device) >= selection.counts[:, None]
    rows = selection.rows.masked_fill(unread, -1)
    # All the tokens are one sequence to it, of which it uses only the bounds.
    bounds = torch.arange(0, 2 * tokens, tokens, dtype=torch.int32, device=out.device)
    unified_attention_sparse_mla(
        q=torch.cat([q_latent, q_shared], 2),
        kv=_in_tiles(cache.view(-1, cache.shape[2])),
        out=out,
        cu_seqlens_q=bounds,
        max_seqlen_q=tokens,
        seqused_k=bounds[1:],
        max_seqlen_k=width,
        softmax_scale=scale,
        topk_indices=rows,
        block_table=rows,
        kv_lora_rank=rank,
    )
    out.masked_fill_((rows < 0).all(1)[:, None, None], 0)  # it gives NaN for those


def _in_tiles(rows: Tensor) -> Tensor:
    """A copy only for a host cache's hot rows, and only if top-k is no multiple of the tile."""
    if missing := -len(rows) % KEY_TILE:
        rows = torch.nn.functional.pad(rows, (0, 0, 0, missing))
    return rows.view(-1, KEY_TILE, 1, rows.shape[1])
