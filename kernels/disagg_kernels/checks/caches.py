"""Self-check probes of RoPE and the KV cache writes."""

import torch
from torch import Tensor

from disagg_kernels.attention import GqaCache
from disagg_kernels.checks.draw import FEW, Draw, Paged
from disagg_kernels.indexer import Pooling, rotates
from disagg_kernels.operation import Form
from disagg_kernels.packing import ScaleFormat, record_bytes, unpacked
from disagg_kernels.targets import e4m3_of


def rope(
    run: Form, draw: Draw, heads: int, head_dim: int, rotated: int, pairs: bool
) -> list[Tensor]:
    x = draw.normal(draw.tokens, heads, head_dim)
    return [run(x, draw.rotation(draw.tokens, rotated, pairs))]


def rope_cache_write(
    run: Form,
    draw: Draw,
    heads: int,
    rank: int,
    shared: int,
    key_dim: int,
    pairs: bool | None,
    scales: ScaleFormat | None,
) -> list[Tensor]:
    paged = _step(draw)
    q, tokens = draw.columns(paged.tokens, heads, key_dim), paged.tokens
    latent, key = draw.normal(tokens, rank), draw.columns(tokens, rank + shared)[:, rank:]
    rotation = None if pairs is None else draw.rotation(tokens, shared, pairs)
    if scales:
        cache = paged.blank(torch.uint8, record_bytes(rank, shared))
    else:
        cache = paged.blank(draw.dtype, rank + shared)
    q = run(q, latent, key, rotation, cache, paged.sequences.cache_rows, scales)
    return [q[paged.live], *unpacked(cache, rank, torch.float32).split([rank, shared], 2)]


def gqa_cache_write(
    run: Form,
    draw: Draw,
    heads: int,
    kv_heads: int,
    key_dim: int,
    stored: torch.dtype,
    rotated: int | None = None,
) -> list[Tensor]:
    paged = _step(draw)
    q, k, v = (draw.columns(paged.tokens, n, key_dim) for n in (heads, kv_heads, kv_heads))
    keys, values = (paged.blank(stored, kv_heads, key_dim) for _ in "kv")
    cache = GqaCache(keys, values) if stored == draw.dtype else GqaCache(keys, values, 0.5, 0.25)
    rotation = draw.rotation(paged.tokens, rotated or key_dim, pairs=False)
    q = run(q, k, v, rotation, cache, paged.sequences.cache_rows)
    return [q[paged.live], k[paged.live], keys, values]


def index_cache_write(
    run: Form, draw: Draw, head_dim: int, pool: int, scales: ScaleFormat | None
) -> list[Tensor]:
    paged = draw.prefilling()
    keys, pooling = draw.normal(paged.tokens, head_dim), None
    pending = draw.normal(paged.slots, 2, pool, head_dim)
    if pool > 1:
        pooling = Pooling(draw.normal(*keys.shape), draw.fp32(pool, head_dim), pending)
    cache = paged.blank(e4m3_of(draw.device) if scales else draw.dtype, head_dim, pool=pool)
    key_scales = paged.blank(torch.float32, pool=pool) if scales else None
    run(keys, pooling, cache, paged.sequences, key_scales, scales, rotates(head_dim, scales))
    return [cache if key_scales is None else cache.float() * key_scales[..., None], pending]


def _step(draw: Draw) -> Paged:
    return draw.decoding() if draw.tokens == FEW else draw.prefilling()
