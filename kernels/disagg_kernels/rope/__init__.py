"""Rotary embeddings, alone and fused with the write to a paged cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from disagg_kernels.attention.keys import GqaCache
from disagg_kernels.operation import (
    Form,
    operation,
    require,
    require_dense,
    require_packed_heads,
    require_shape,
)
from disagg_kernels.packing import LEAST_SCALE, ScaleFormat, record_bytes


class Rotation(NamedTuple):
    """The angles of a step's tokens."""

    cos: Tensor  # [T, rotated channels / 2] fp32
    sin: Tensor
    pairs: bool  # rotate channels (2i, 2i + 1), rather than (i, i + half)

    @property
    def width(self) -> int:
        return 2 * self.cos.shape[1]


@operation(triton="triton")
def rope(form: Form, x: Tensor, rotation: Rotation) -> Tensor:
    """Rotate the leading channels of x [T, H, d] in place."""
    require_shape("x", x, *x.shape)
    require(rotation.width <= x.shape[2], "the rotation is wider than the head")
    _check_rotation(rotation, len(x), rotation.width)
    form(x, rotation)
    return x


@operation(aiter="aiter", triton="triton")
def rope_cache_write(
    form: Form,
    q: Tensor,
    latent: Tensor,
    shared_key: Tensor,
    rotation: Rotation | None,
    cache: Tensor,
    cache_rows: Tensor,
    scale_format: ScaleFormat | None = None,
) -> Tensor:
    """MLA: store [latent | rotated shared_key] at `cache_rows` of cache [pages, page, rank + r],
    skipping row -1. Returns q [T, H, d] with its last r channels rotated in place.

    With a scale format, the cache holds the uint8 records of packing.py instead.
    """
    tokens, rank, shared = len(q), latent.shape[1], shared_key.shape[1]
    require_shape("q", q, *q.shape)
    require_shape("latent", latent, tokens, rank)
    require_shape("shared_key", shared_key, tokens, shared)
    require_dense("cache_rows", cache_rows, tokens)
    if scale_format is None:
        require(cache.dtype == latent.dtype, "a packed cache needs its scale_format")
        require_dense("cache", cache, *cache.shape[:2], rank + shared)
    else:
        require(scale_format in LEAST_SCALE, f"unknown scale format {scale_format!r}")
        require(cache.dtype == torch.uint8, "a packed cache must be uint8")
        require(rank % 4 == shared % 2 == 0, "the fields of a packed record must start on 4 bytes")
        require_dense("cache", cache, *cache.shape[:2], record_bytes(rank, shared))
    if rotation:
        _check_rotation(rotation, tokens, shared)
    form(q, latent, shared_key, rotation, cache, cache_rows, scale_format)
    return q


@operation(triton="triton")
def gqa_cache_write(
    form: Form,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotation: Rotation,
    cache: GqaCache,
    cache_rows: Tensor,
) -> Tensor:
    """GQA: rotate the leading channels of q and k in place, and store k and v [T, kv heads, d] at
    `cache_rows`, skipping row -1. An 8-bit cache saturates. Returns q."""
    require_packed_heads("q", q, len(k), q.shape[1], k.shape[2])
    for name, new, pool in (("k", k, cache.keys), ("v", v, cache.values)):
        require_packed_heads(name, new, *k.shape)
        require_dense(f"the cache of {name}", pool, *cache.keys.shape[:2], *k.shape[1:])
    require_dense("cache_rows", cache_rows, len(k))
    require(rotation.width <= k.shape[2], "the rotation is wider than the head")
    _check_rotation(rotation, len(k), rotation.width)
    form(q, k, v, rotation, cache, cache_rows)
    return q


def _check_rotation(rotation: Rotation, tokens: int, width: int) -> None:
    require_dense("cos", rotation.cos, tokens, width // 2)
    require_dense("sin", rotation.sin, tokens, width // 2)
