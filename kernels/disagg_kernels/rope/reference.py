"""RoPE and the KV cache writes in plain PyTorch."""

import torch
from torch import Tensor

from disagg_kernels.attention.keys import GqaCache
from disagg_kernels.packing import ScaleFormat, e4m3_bytes, packed
from disagg_kernels.rope import Rotation


def rope(x: Tensor, rotation: Rotation) -> None:
    width = rotation.width
    if rotation.pairs:
        first, second = x[..., 0:width:2], x[..., 1:width:2]
    else:
        first, second = x[..., : width // 2], x[..., width // 2 : width]
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    rotated_first = (first * cos).addcmul_(second, sin, value=-1)
    torch.addcmul(second * cos, first, sin, out=second)
    first.copy_(rotated_first)


def rope_cache_write(
    q: Tensor,
    latent: Tensor,
    shared_key: Tensor,
    rotation: Rotation | None,
    cache: Tensor,
    cache_rows: Tensor,
    scale_format: ScaleFormat | None,
) -> None:
    records = torch.cat([latent, shared_key], 1)
    if rotation:
        rope(q[..., -rotation.width :], rotation)
        rope(records[:, None, -rotation.width :], rotation)
    if scale_format:
        records = packed(records, latent.shape[1], scale_format)
    _store(cache, cache_rows, records)


def gqa_cache_write(
    q: Tensor, k: Tensor, v: Tensor, rotation: Rotation, cache: GqaCache, cache_rows: Tensor
) -> None:
    rope(q, rotation)
    rope(k, rotation)
    for new, pool, scale in (
        (k, cache.keys, cache.key_scale),
        (v, cache.values, cache.value_scale),
    ):
        if cache.quantized:
            new, pool = e4m3_bytes(new.float() / scale), pool.view(torch.uint8)
        _store(pool, cache_rows, new)


def _store(pool: Tensor, rows: Tensor, entries: Tensor) -> None:
    if min(rows.tolist()) < 0:
        rows, entries = rows[rows >= 0], entries[rows >= 0]
    pool.flatten(0, 1)[rows] = entries
