"""Causal grouped-query attention over a paged cache."""

from torch import Tensor

from disagg_kernels.attention.keys import GqaCache
from disagg_kernels.batch import Sequences
from disagg_kernels.operation import Form, operation, require, require_dense, require_shape
from disagg_kernels.rounding import Activations, hinted


@operation(hopper="hopper", cudnn="cudnn", aiter="aiter", triton="triton")
def gqa_prefill(
    form: Form,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: GqaCache,
    sequences: Sequences,
    scale: float,
    rounding: int | None = None,
) -> Activations:
    """Causal attention for prefill chunks.

    q [T, H, d] against each sequence's cached history and this chunk's own k and v.
    """
    _check(q, cache, sequences)
    require_shape("k", k, len(q), *cache.keys.shape[2:])
    require_shape("v", v, *k.shape)
    return hinted(form, rounding, len(q))(q, k, v, cache, sequences, scale)


@operation(triton="triton")
def gqa_decode(
    form: Form, q: Tensor, cache: GqaCache, sequences: Sequences, scale: float
) -> Tensor:
    """Attention for decoding tokens.

    q [T, H, d] against the cache, which already holds these tokens.
    """
    _check(q, cache, sequences)
    return form(q, cache, sequences, scale)


def _check(q: Tensor, cache: GqaCache, sequences: Sequences) -> None:
    shape = cache.keys.shape
    require_shape("q", q, len(sequences.owners), q.shape[1], shape[3])
    require_dense("the key cache", cache.keys, *shape)
    require_dense("the value cache", cache.values, *shape)
    require(cache.quantized or cache.keys.dtype == q.dtype, "the cache must be e4m3, or as q")
    require(q.shape[1] % shape[2] == 0, "query heads must be a multiple of key heads")
