import torch
from torch import Tensor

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
) -> None:
    records = torch.cat([latent, shared_key], 1)
    if rotation:
        rope(q[..., -rotation.width :], rotation)
        rope(records[:, None, -rotation.width :], rotation)
    live = cache_rows >= 0
    cache.flatten(0, 1)[cache_rows[live]] = records[live]


def gqa_cache_write(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotation: Rotation,
    key_cache: Tensor,
    value_cache: Tensor,
    cache_rows: Tensor,
) -> None:
    rope(q, rotation)
    rope(k, rotation)
    if int(cache_rows.min()) < 0:
        live = cache_rows >= 0
        k, v, cache_rows = k[live], v[live], cache_rows[live]
    key_cache.flatten(0, 1)[cache_rows] = k
    value_cache.flatten(0, 1)[cache_rows] = v
