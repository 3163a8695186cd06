import torch
from torch import Tensor

from disagg_kernels.attention.keys import GqaCache
from disagg_kernels.rope import Rotation
from disagg_kernels.rope.packing import E4M3_MAX, LEAST_SCALE, TILE, ScaleFormat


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
        records = _packed(records, latent.shape[1], scale_format)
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
        if cache.quantised:
            new, pool = _e4m3_bytes(new.float() / scale), pool.view(torch.uint8)
        _store(pool, cache_rows, new)


def _store(pool: Tensor, rows: Tensor, entries: Tensor) -> None:
    if min(rows.tolist()) < 0:
        rows, entries = rows[rows >= 0], entries[rows >= 0]
    pool.flatten(0, 1)[rows] = entries


def _packed(records: Tensor, rank: int, scale_format: ScaleFormat) -> Tensor:
    tiles = records[:, :rank].float().unflatten(1, (-1, TILE))
    # In fp64, because a GPU would multiply by a rounded reciprocal.
    scales = (tiles.abs().amax(2).double() / E4M3_MAX).float().clamp_min(LEAST_SCALE[scale_format])
    if scale_format == "pow2_fp32":
        scales = scales.double().log2().ceil().exp2().float()
    fields = _e4m3_bytes(tiles / scales[..., None]).flatten(1), scales, records[:, rank:].bfloat16()
    return torch.cat([x.contiguous().view(torch.uint8) for x in fields if x.numel()], 1)


def _e4m3_bytes(x: Tensor) -> Tensor:
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
