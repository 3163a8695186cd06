"""Prefill attention with cuDNN on the bulk of each long chunk, and Triton on the rest.

cuDNN plans every new shape for up to a second, so it is shown only a few: a whole number of
blocks of queries (a chunk's *body*), against themselves or against a whole piece of history.
"""

import torch
from torch import Tensor

from disagg_kernels.attention import triton_flash
from disagg_kernels.attention.keys import GqaCache, Keys, ReadHistory
from disagg_kernels.attention.triton_flash import Partial
from disagg_kernels.batch import Sequences

BLOCK_TOKENS = 2048
_WIDTHS = ((64, 64), (128, 128), (192, 128))


def obstacle(dtype: torch.dtype, key_dim: int, value_dim: int) -> str | None:
    if dtype != torch.bfloat16 or (key_dim, value_dim) not in _WIDTHS:
        return "it needs bfloat16 and heads of 64, 128 or 192 by 128"
    return None


def gqa_prefill(
    q: Tensor, k: Tensor, v: Tensor, cache: GqaCache, sequences: Sequences, scale: float
) -> Tensor:
    return attend_chunks(q, Keys(k, v), cache.reader(q.dtype), sequences, scale)


def attend_chunks(
    q: Tensor, own: Keys, read_history: ReadHistory, sequences: Sequences, scale: float
) -> Tensor:
    """Attention of chunks over themselves and their history. Keys include shared channels."""
    if len(sequences) == 1 and len(q) % BLOCK_TOKENS == 0 and not sequences.cached[0]:
        return _attend(q, own.keys, own.values, scale, causal=True)[0]
    partial = Partial(q, own.values.shape[2], scale)
    if any(length % BLOCK_TOKENS for length in sequences.lengths):
        partial.begin(own, sequences, skip_block=BLOCK_TOKENS)
    for n, tokens in sequences.spans():
        rest = sequences.lengths[n] % BLOCK_TOKENS
        body = slice(tokens.start, tokens.stop - rest)
        has_body = body.stop > body.start
        if has_body:
            result = _attend(q[body], own.keys[body], own.values[body], scale, causal=True)
            partial.fold(body, *result, first=True)
        for piece in triton_flash.history_pieces(read_history, sequences, n):
            if has_body and len(piece.keys) == triton_flash.PIECE_TOKENS:
                result = _attend(q[body], piece.keys, piece.values, scale, causal=False)
                partial.fold(body, *result, first=False)
                if rest:
                    partial.resume(piece, sequences, n, skip_block=BLOCK_TOKENS)
            else:
                partial.resume(piece, sequences, n)
    return partial.out


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> tuple[Tensor, Tensor]:
    """The output [T, H, dv] and its natural log-sum-exp [H, T], which the public call withholds."""
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *(x.transpose(0, 1)[None] for x in (q, k, v)), None, True, is_causal=causal, scale=scale
    )
    return out[0].transpose(0, 1).contiguous(), lse.reshape(q.shape[1], len(q))
