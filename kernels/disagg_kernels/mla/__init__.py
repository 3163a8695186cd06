"""Multi-head latent attention (MLA), dense and sparse.

The cache is [pages, page, rank + r], a latent and a shared key,
or holds the uint8 records of packing.py.

Dense prefill expands latents into keys and values, which costs least for many queries. The
others take queries that have absorbed the key weights, and return mixtures of latents.
Every operation expects the step's own tokens to be in the cache already.
"""

import torch
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.indexer import Selection
from disagg_kernels.operation import Form, operation, require, require_dense, require_shape
from disagg_kernels.packing import shared_width
from disagg_kernels.rounding import Activations, hinted


@operation(hopper="hopper_prefill", cudnn="cudnn", aiter="aiter_prefill", triton="triton")
def dense_mla_prefill(
    form: Form,
    q: Tensor,
    cache: Tensor,
    expansion: Tensor,
    sequences: Sequences,
    scale: float,
    rounding: int | None = None,
) -> Activations:
    """Causal MLA for prefill chunks.

    [T, H, v] for q [T, H, nope + r] and expansion [H, nope + v, rank].
    """
    heads, expanded, rank = expansion.shape
    require_shape("q", q, len(sequences.owners), heads, q.shape[2])
    require_dense("expansion", expansion, heads, expanded, rank)
    nope = q.shape[2] - _check_cache(cache, rank, q.dtype)
    require(0 < nope < expanded, "q does not fit the expansion")
    return hinted(form, rounding, len(q))(q, cache, expansion, sequences, scale)


@operation(hopper="hopper", aiter="aiter_decode", triton="triton")
def dense_mla_decode(
    form: Form,
    q_latent: Tensor,
    q_shared: Tensor,
    cache: Tensor,
    sequences: Sequences,
    scale: float,
) -> Tensor:
    """Absorbed MLA for decoding tokens.

    q_latent [T, H, rank] and q_shared [T, H, r] against each token's whole past.
    """
    out = _check_absorbed(q_latent, q_shared, cache, len(sequences.owners))
    form(q_latent, q_shared, cache, sequences, scale, out)
    return out


@operation(hopper="hopper_sparse", aiter="aiter_sparse", triton="triton")
def sparse_mla(
    form: Form,
    q_latent: Tensor,
    q_shared: Tensor,
    cache: Tensor,
    selection: Selection,
    scale: float,
    prefill: Sequences | None = None,
) -> Tensor:
    """Absorbed MLA over the selected rows only. A token with no valid row gives zeros.

    `prefill` may tell a backend which tokens are chunks of which sequences. Each of those must
    select rows of its own sequence only, and none twice.
    """
    out = _check_absorbed(q_latent, q_shared, cache, len(selection.rows))
    require_shape("rows", selection.rows, *selection.rows.shape)
    require_dense("counts", selection.counts, len(out))
    form(q_latent, q_shared, cache, selection, scale, out, prefill)
    return out


@operation(triton="triton_expand")
def expand_latents(
    form: Form, latents: Tensor, weights: Tensor, rounding: int | None = None
) -> Activations:
    """Values [T, H, v], from absorbed MLA's latents [T, H, rank] and weights [H, v, rank]."""
    heads, dim, rank = weights.shape
    require_dense("latents", latents, len(latents), heads, rank)
    require_dense("a head's weights", weights[0], dim, rank)
    return hinted(form, rounding, len(latents))(latents, weights)


def _check_absorbed(q_latent: Tensor, q_shared: Tensor, cache: Tensor, tokens: int) -> Tensor:
    _, heads, rank = q_latent.shape
    require_shape("q_latent", q_latent, tokens, heads, rank)
    require_shape("q_shared", q_shared, tokens, heads, _check_cache(cache, rank, q_latent.dtype))
    return q_latent.new_empty(tokens, heads, rank)


def _check_cache(cache: Tensor, rank: int, dtype: torch.dtype) -> int:
    """Returns the width of the shared key."""
    require_dense("cache", cache, *cache.shape)
    require(cache.dtype in (dtype, torch.uint8), "the cache must be packed, or as the queries")
    return shared_width(cache, rank)
