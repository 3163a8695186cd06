"""Causal grouped-query attention over paged caches [pages, page, kv heads, d]."""

from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.operation import Form, operation, require, require_dense, require_shape


@operation(triton="triton")
def gqa_prefill(
    form: Form,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    sequences: Sequences,
    scale: float,
    out: Tensor,
) -> Tensor:
    """q [T, H, d] against each sequence's cached history and this chunk's own k and v."""
    _check(q, key_cache, value_cache, sequences, out)
    require_shape("k", k, len(q), *key_cache.shape[2:])
    require_shape("v", v, len(q), *value_cache.shape[2:])
    form(q, k, v, key_cache, value_cache, sequences, scale, out)
    return out


@operation(triton="triton")
def gqa_decode(
    form: Form,
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    sequences: Sequences,
    scale: float,
    out: Tensor,
) -> Tensor:
    """q [T, H, d] against the cache, which already holds these tokens."""
    _check(q, key_cache, value_cache, sequences, out)
    require_dense("value_cache", value_cache, *key_cache.shape)
    form(q, key_cache, value_cache, sequences, scale, out)
    return out


def _check(
    q: Tensor, key_cache: Tensor, value_cache: Tensor, sequences: Sequences, out: Tensor
) -> None:
    tokens, heads, dim = len(sequences.owners), q.shape[1], key_cache.shape[3]
    require_shape("q", q, tokens, heads, dim)
    require_dense("key_cache", key_cache, *key_cache.shape)
    require_dense("value_cache", value_cache, *key_cache.shape[:3], value_cache.shape[3])
    require_dense("out", out, tokens, heads, value_cache.shape[3])
    require(heads % key_cache.shape[2] == 0, "query heads must be a multiple of key heads")
