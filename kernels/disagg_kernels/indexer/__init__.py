"""The indexer, which picks the rows that sparse MLA reads.

Its cache is [pages, page / pool, d]: one key for each finished pool of tokens, or with a pool
of 1, for each token. In e4m3 it comes with `key_scales` [pages, page / pool].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.operation import Form, operation, require, require_dense, require_shape
from disagg_kernels.packing import LEAST_SCALE, SHRINK, ScaleFormat

# Against e4m3 keys, each head of a query is rounded to e4m3 too, under the power of two that brings
# its largest value, or this one, into [128, 256), or half that in fnuz.
LEAST_QUERY = 2.0**-60


class Selection(NamedTuple):
    rows: Tensor  # [T, width] int32 rows of the latent cache; -1 may stand anywhere
    counts: Tensor  # [T] int32; entries from here on are not read


class Pooling(NamedTuple):
    """Inputs of key pooling.

    A pool's key is the mean of its tokens' keys under softmax(logits + bias), per channel.
    """

    logits: Tensor  # [T, d]
    bias: Tensor  # [pool, d]
    pending: Tensor  # [slots, 2, pool, d] keys and logits of each request's unfinished pool


def rotates(head_dim: int, scale_format: ScaleFormat | None) -> bool:
    """Whether keys and queries should pass through `hadamard`: in 8 bits, where there is one."""
    return scale_format is not None and head_dim.bit_count() == 1


def hadamard_gain(dim: int) -> float:
    """The power of two next to 1 / sqrt(dim), which every dtype holds exactly."""
    return 2.0 ** -(dim.bit_length() // 2)


def hadamard(dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Sylvester's matrix [dim, dim], times `hadamard_gain`. It spreads an outlier over all
    channels, whose rounding errors then average out. Applied to both keys and queries, it scales
    every score alike."""
    matrix = torch.full((1, 1), hadamard_gain(dim))
    while len(matrix) < dim:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.to(device, dtype)


@operation(triton="triton_write")
def index_cache_write(
    form: Form,
    keys: Tensor,
    pooling: Pooling | None,
    cache: Tensor,
    sequences: Sequences,
    key_scales: Tensor | None = None,
    scale_format: ScaleFormat | None = None,
    rotate: bool = False,
) -> None:
    """Writes indexer keys to their cache.

    Store the key of every pool that keys [T, d] finish. `pending` advances by
    `sequences.kept` tokens; a pool finished by tokens that are not kept is written again later.
    With `rotate`, a finished key is multiplied by `hadamard` before it is rounded to e4m3.
    """
    tokens, dim = len(sequences.owners), cache.shape[2]
    require_shape("keys", keys, tokens, dim)
    _check_cache(cache, key_scales, keys.dtype)
    require(key_scales is None or scale_format in LEAST_SCALE, "e4m3 keys need a scale_format")
    require(not rotate or rotates(dim, scale_format), "only e4m3 keys of 2^n channels are rotated")
    if pooling:
        pool = len(pooling.bias)
        require_shape("logits", pooling.logits, tokens, dim)
        require_dense("bias", pooling.bias, pool, dim)
        require_dense("pending", pooling.pending, len(pooling.pending), 2, pool, dim)
    form(keys, pooling, cache, sequences, key_scales, scale_format, rotate)


@operation(hopper="hopper", aiter="aiter", triton="triton_select")
def index_select(
    form: Form,
    q: Tensor,
    head_weights: Tensor,
    cache: Tensor,
    sequences: Sequences,
    top_k: int,
    pool: int = 1,
    key_scales: Tensor | None = None,
) -> Selection:
    """Selects the top-k cache rows for each query.

    Score each finished pool as sum_h head_weights[t, h] * relu(q[t, h] . key), and keep the
    tokens of the best top_k / pool, then those of the unfinished pool, in order of position.
    The lower position wins a tie, and NaN ranks as -inf.
    """
    tokens, heads = len(sequences.owners), q.shape[1]
    require_dense("q", q, tokens, heads, cache.shape[2])
    require_dense("head_weights", head_weights, tokens, heads)
    _check_cache(cache, key_scales, q.dtype)
    require(top_k > 0 and top_k % pool == 0, "top_k must be a positive multiple of the pool")
    selection = Selection(
        q.new_empty(tokens, top_k + pool - 1, dtype=torch.int32),
        q.new_empty(tokens, dtype=torch.int32),
    )
    form(q, head_weights, cache, key_scales, sequences, top_k, pool, selection)
    return selection


def _check_cache(cache: Tensor, key_scales: Tensor | None, dtype: torch.dtype) -> None:
    require_dense("cache", cache, *cache.shape)
    fits = cache.dtype == dtype if key_scales is None else cache.dtype in SHRINK
    require(fits, "keys must be e4m3 with scales, or as the input without")
    if key_scales is not None:
        require_dense("key_scales", key_scales, *cache.shape[:2])
        require(key_scales.dtype == torch.float32, "key_scales must be float32")
