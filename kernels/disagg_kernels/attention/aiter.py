"""Prefill attention on AITER.

It uses AITER's ragged flash attention: every chunk against itself in one call,
then against its history a piece at a time. Pieces are gathered, so any page size and format serve.
"""

import aiter
import numpy as np
import torch
from torch import Tensor

from disagg_kernels.attention.keys import GqaCache, Keys, ReadHistory
from disagg_kernels.attention.triton_flash import Partial, history_pieces
from disagg_kernels.batch import Sequences, upload

_WIDTHS = (64, 64), (128, 128), (192, 128), (256, 256)


def obstacle(dtype: torch.dtype, key_dim: int, value_dim: int) -> str | None:
    if dtype.itemsize != 2 or (key_dim, value_dim) not in _WIDTHS:
        return "it needs a 16-bit dtype and heads of 64, 128, 256 or 192 by 128"
    return None


def gqa_prefill(
    q: Tensor, k: Tensor, v: Tensor, cache: GqaCache, sequences: Sequences, scale: float
) -> Tensor:
    return attend_chunks(q, Keys(k, v), cache.reader(q.dtype), sequences, scale)


def attend_chunks(
    q: Tensor, own: Keys, read_history: ReadHistory, sequences: Sequences, scale: float
) -> Tensor:
    """Attention of chunks over themselves and their history. Keys include shared channels."""
    starts, longest = sequences.starts, max(sequences.lengths)
    out, lse = _attend(q, own, (starts, starts), (longest, longest), scale, causal=True)
    if not any(sequences.cached):
        return out
    partial = Partial(q, out.shape[2], scale)
    partial.fold(slice(0, len(q)), out, lse, first=True)
    for n, tokens in sequences.spans():
        for piece in history_pieces(read_history, sequences, n):
            lengths = sequences.lengths[n], len(piece.keys)
            of_q, of_keys = upload([np.array([0, length]) for length in lengths], q.device)
            result = _attend(q[tokens], piece, (of_q, of_keys), lengths, scale, causal=False)
            partial.fold(tokens, *result, first=False)
    return partial.out


def _attend(
    q: Tensor,
    keys: Keys,
    starts: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    scale: float,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """The output [T, H, dv] and its natural log-sum-exp [H, T]. Pairs are of queries, then keys."""
    out, lse = aiter.flash_attn_varlen_func(
        q=q,
        k=keys.keys,
        v=keys.values,
        cu_seqlens_q=starts[0],
        cu_seqlens_k=starts[1],
        max_seqlen_q=longest[0],
        max_seqlen_k=longest[1],
        softmax_scale=scale,
        causal=causal,
        return_lse=True,
    )
    return out.contiguous(), lse.contiguous()
