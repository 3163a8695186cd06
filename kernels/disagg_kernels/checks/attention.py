"""Self-check probes of attention and the indexer."""

from functools import partial

import torch
from torch import Tensor

from disagg_kernels.attention import GqaCache
from disagg_kernels.checks.draw import FEW, Draw, Paged
from disagg_kernels.indexer import Selection
from disagg_kernels.operation import Form
from disagg_kernels.packing import ScaleFormat
from disagg_kernels.rounding import Activations
from disagg_kernels.targets import e4m3_of

SHARPNESS = 2  # or attention would be so even that a wrong score changed little


def gqa_prefill(
    run: Form,
    draw: Draw,
    heads: int,
    kv_heads: int,
    key_dim: int,
    stored: torch.dtype,
    rounding: int | None = None,
) -> list[Activations]:
    paged = draw.prefilling()
    q, k, v = (draw.columns(paged.tokens, n, key_dim) for n in (heads, kv_heads, kv_heads))
    cache = _gqa_cache(draw, paged, kv_heads, key_dim, stored)
    call = partial(run, q, k, v, cache, paged.sequences, SHARPNESS * key_dim**-0.5)
    return [*call().split(paged.sequences.lengths), *([call(rounding)] if rounding else [])]


def gqa_decode(
    run: Form, draw: Draw, heads: int, kv_heads: int, key_dim: int, stored: torch.dtype
) -> list[Tensor]:
    paged = draw.decoding()
    q = draw.columns(paged.tokens, heads, key_dim)
    cache = _gqa_cache(draw, paged, kv_heads, key_dim, stored)
    return [run(q, cache, paged.sequences, SHARPNESS * key_dim**-0.5)[paged.live]]


def dense_mla_prefill(
    run: Form,
    draw: Draw,
    heads: int,
    rank: int,
    shared: int,
    key_dim: int,
    value_dim: int,
    scales: ScaleFormat | None,
    rounding: int | None = None,
) -> list[Activations]:
    paged = draw.prefilling()
    q, cache = draw.columns(paged.tokens, heads, key_dim), paged.latents(rank, shared, scales)
    expansion = draw.normal(heads, key_dim - shared + value_dim, rank) * rank**-0.5
    call = partial(run, q, cache, expansion, paged.sequences, SHARPNESS * key_dim**-0.5)
    return [*call().split(paged.sequences.lengths), *([call(rounding)] if rounding else [])]


def expand_latents(
    run: Form, draw: Draw, heads: int, rank: int, value_dim: int, rounding: int | None
) -> list[Activations]:
    weights = (draw.normal(heads, 2 * value_dim, rank) * rank**-0.5)[:, value_dim:]
    return [run(draw.normal(draw.tokens, heads, rank), weights, rounding)]


def dense_mla_decode(
    run: Form, draw: Draw, heads: int, rank: int, shared: int, scales: ScaleFormat | None
) -> list[Tensor]:
    paged, scale = draw.decoding(), SHARPNESS * (rank + shared) ** -0.5
    q = draw.normal(paged.tokens, heads, rank + shared).split([rank, shared], 2)
    return [run(*q, paged.latents(rank, shared, scales), paged.sequences, scale)[paged.live]]


def sparse_mla(
    run: Form, draw: Draw, heads: int, rank: int, shared: int, scales: ScaleFormat | None
) -> list[Tensor]:
    tokens, width = min(draw.tokens, 523), 80  # enough for a long chunk, and none split
    paged = Paged(draw, [(120, tokens)], decoding=False)
    rows = paged.rows().int()[draw.uniform(0, 1, tokens, 120 + tokens).argsort(1)[:, :width]]
    rows[:, 1::7] = -1
    selection = Selection(rows, draw.integers(width // 2, width, tokens))
    q = draw.normal(tokens, heads, rank + shared).split([rank, shared], 2)
    cache, scale = paged.latents(rank, shared, scales), SHARPNESS * (rank + shared) ** -0.5
    outs = [run(*q, cache, selection, scale, hint) for hint in (None, paged.sequences)]
    first = Selection(selection.rows[:1], selection.counts[:1])  # alone, it may take another kernel
    return [*outs, run(*(x[:1] for x in q), cache, first, scale, None)]


def index_select(
    run: Form,
    draw: Draw,
    heads: int,
    head_dim: int,
    kept: int,
    pool: int,
    scales: ScaleFormat | None,
) -> list[Tensor]:
    """Probe with small integers: every score is exact, so all backends must select alike."""
    top_k = kept * pool
    past_top_k = top_k + top_k // 4 + 21
    if draw.tokens == FEW:
        paged = draw.decoding(past_top_k)
    else:
        paged = Paged(draw, [(past_top_k, min(draw.tokens, 40)), (0, 9)], decoding=False)
    stored = e4m3_of(draw.device) if scales else draw.dtype
    keys = paged.filled(lambda n: draw.integers(-2, 2, n, head_dim).float().to(stored), pool)
    key_scales = paged.filled(lambda n: draw.integers(1, 4, n) / 2, pool) if scales else None
    q = draw.integers(-2, 2, paged.tokens, heads, head_dim).to(draw.dtype)
    weights = draw.integers(-2, 2, paged.tokens, heads).float()
    return [*run(q, weights, keys, paged.sequences, top_k, pool, key_scales)]


def _gqa_cache(draw: Draw, paged: Paged, heads: int, dim: int, stored: torch.dtype) -> GqaCache:
    keys, values = (paged.filled(lambda n: draw.normal(n, heads, dim, dtype=stored)) for _ in "kv")
    return GqaCache(keys, values) if stored == draw.dtype else GqaCache(keys, values, 0.5, 2.0)
