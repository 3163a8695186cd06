"""The indexer, which picks the rows that sparse MLA reads.

Its cache is [pages, page / pool, d]: one key for each finished pool of tokens, or with a pool
of 1, for each token.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.operation import Form, operation, require, require_dense, require_shape


class Selection(NamedTuple):
    rows: Tensor  # [T, width] int32 rows of the latent cache; -1 may stand anywhere
    counts: Tensor  # [T] int32; entries from here on are not read


class Pooling(NamedTuple):
    """A pool's key is the mean of its tokens' keys under softmax(logits + bias), per channel."""

    logits: Tensor  # [T, d]
    bias: Tensor  # [pool, d]
    pending: Tensor  # [slots, 2, pool, d] keys and logits of each request's unfinished pool


@operation(triton="triton_write")
def index_cache_write(
    form: Form, keys: Tensor, pooling: Pooling | None, cache: Tensor, sequences: Sequences
) -> None:
    """Store the key of every pool that keys [T, d] finish. `pending` advances by
    `sequences.kept` tokens; a pool finished by tokens that are not kept is written again later."""
    tokens, dim = len(sequences.owners), cache.shape[2]
    require_shape("keys", keys, tokens, dim)
    require_dense("cache", cache, *cache.shape)
    if pooling:
        pool = len(pooling.bias)
        require_shape("logits", pooling.logits, tokens, dim)
        require_dense("bias", pooling.bias, pool, dim)
        require_dense("pending", pooling.pending, len(pooling.pending), 2, pool, dim)
    form(keys, pooling, cache, sequences)


@operation(triton="triton_select")
def index_select(
    form: Form,
    q: Tensor,
    head_weights: Tensor,
    cache: Tensor,
    sequences: Sequences,
    top_k: int,
    pool: int = 1,
) -> Selection:
    """Score each finished pool as sum_h head_weights[t, h] * relu(q[t, h] . key), and keep the
    tokens of the best top_k / pool, then those of the unfinished pool, in order of position.
    The lower position wins a tie, and NaN ranks as -inf."""
    tokens, heads = len(sequences.owners), q.shape[1]
    require_dense("q", q, tokens, heads, cache.shape[2])
    require_dense("head_weights", head_weights, tokens, heads)
    require_dense("cache", cache, *cache.shape)
    require(top_k > 0 and top_k % pool == 0, "top_k must be a positive multiple of the pool")
    selection = Selection(
        q.new_empty(tokens, top_k + pool - 1, dtype=torch.int32),
        q.new_empty(tokens, dtype=torch.int32),
    )
    form(q, head_weights, cache, sequences, top_k, pool, selection)
    return selection
