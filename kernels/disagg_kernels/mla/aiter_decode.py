"""Absorbed MLA with AITER's assembly. To it, each token is a sequence and each row a page."""

import torch
from aiter.mla import mla_decode_fwd
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.mla import triton
from disagg_kernels.mla.triton_ragged import ragged_rows
from disagg_kernels.packing import ScaleFormat
from disagg_kernels.targets import Target
from disagg_kernels.triton_common import multiprocessors

# Those for which its tables list a bf16 kernel of one query a sequence that is not persistent.
HEADS = {"gfx942": (8, 16, 32, 128), "gfx950": (8, 16, 32, 64, 128)}
# Only gfx950's kernels were rebuilt with 64-bit offsets, and no self-check reaches that far.
MOST_POOL_BYTES = 1 << 32
CAVEAT = "triton takes over if a layer's cache passes 4 GiB"
# With one split, where the result goes depends on the head count.
LEAST_SPLITS, MOST_SPLITS = 2, 16


def obstacle(
    target: Target,
    dtype: torch.dtype,
    heads: int,
    rank: int,
    shared: int,
    scales: ScaleFormat | None,
) -> str | None:
    if scales:
        return "it cannot read a packed cache"
    if (dtype, rank, shared) != (torch.bfloat16, 512, 64):
        return "it needs bfloat16, latents of 512 and a shared key of 64"
    if heads not in HEADS[target.name]:
        return f"it needs {' or '.join(map(str, HEADS[target.name]))} heads on {target.name}"
    return None


def dense_mla_decode(
    q_latent: Tensor,
    q_shared: Tensor,
    cache: Tensor,
    sequences: Sequences,
    scale: float,
    out: Tensor,
) -> None:
    if cache.nbytes > MOST_POOL_BYTES:
        return triton.dense_mla_decode(q_latent, q_shared, cache, sequences, scale, out)
    tokens, positions = len(out), sequences.positions
    # Padding attends to one row, whatever it holds: an empty sequence would divide by zero.
    lengths = positions.clamp_min(0) + 1
    rows, bounds = ragged_rows(sequences.page_table, sequences.owners, lengths, cache.shape[1])
    each = torch.arange(tokens + 1, dtype=torch.int32, device=out.device)
    # AITER's own splits come from a cache that may drop a tensor which a graph still reads.
    splits = max(LEAST_SPLITS, min(multiprocessors(out.device) // tokens, MOST_SPLITS))
    mla_decode_fwd(
        q=torch.cat([q_latent, q_shared], 2),
        kv_buffer=cache.view(-1, 1, 1, cache.shape[2]),
        o=out,
        qo_indptr=each,
        kv_indptr=bounds,
        kv_indices=rows,
        kv_last_page_lens=torch.ones_like(lengths),
        max_seqlen_q=1,
        page_size=1,
        sm_scale=scale,
        num_kv_splits=splits,
        num_kv_splits_indptr=each * splits,
    )
    out.masked_fill_((positions < 0)[:, None, None], 0)
