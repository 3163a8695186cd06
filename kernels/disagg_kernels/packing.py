"""The 8-bit cache formats. Values are e4m3, and stand for themselves times an fp32 scale.

A packed MLA record is `rank` values, a scale for each 128 of them, then the shared key in bf16.
With rank 512 that is 656 bytes, or 528 without a shared key. An indexer key has one scale.

A device holds them in its own e4m3. In fnuz, values stop at 224 and scales are twice as large, so
an entry stands for the same number on every GPU, although its bytes differ.
"""

from typing import Literal

import torch
from torch import Tensor

from disagg_kernels.targets import e4m3_of

# pow2_fp32 rounds each scale up to a power of two, for readers that use only its exponent.
ScaleFormat = Literal["arbitrary_fp32", "pow2_fp32"]

E4M3, E4M3_MAX, TILE = torch.float8_e4m3fn, 448.0, 128
E4M3_FNUZ = torch.float8_e4m3fnuz
# By how much each e4m3's values are smaller than E4M3's, and its scales larger.
SHRINK = {E4M3: 1.0, E4M3_FNUZ: 2.0}
LEAST_SCALE: dict[ScaleFormat, float] = {"arbitrary_fp32": 2.0**-100, "pow2_fp32": 1e-4}


def record_bytes(rank: int, shared: int) -> int:
    return rank + -(-rank // TILE) * 4 + 2 * shared


def shared_width(cache: Tensor, rank: int) -> int:
    """The channels of the shared key in each of the cache's records, packed or not."""
    if cache.dtype != torch.uint8:
        return cache.shape[-1] - rank
    return (cache.shape[-1] - record_bytes(rank, 0)) // 2


def record_fields(cache: Tensor, rank: int) -> tuple[Tensor, Tensor | None, Tensor]:
    """Views of the latents, scales (if packed) and shared keys of records [..., width]."""
    if cache.dtype != torch.uint8:
        return cache[..., :rank], None, cache[..., rank:]
    scales_end = record_bytes(rank, 0)
    return (
        cache.view(e4m3_of(cache.device))[..., :rank],
        cache.view(torch.float32)[..., rank // 4 : scales_end // 4],
        cache.view(torch.bfloat16)[..., scales_end // 2 :],
    )


def packed(records: Tensor, rank: int, scale_format: ScaleFormat) -> Tensor:
    tiles = [quantized(tile, scale_format) for tile in records[:, :rank].split(TILE, 1)]
    values, scales = zip(*tiles, strict=True)
    fields = *values, torch.stack(scales, 1), records[:, rank:].bfloat16()
    return torch.cat([x.contiguous().view(torch.uint8) for x in fields if x.numel()], 1)


def unpacked(records: Tensor, rank: int, dtype: torch.dtype) -> Tensor:
    """[..., rank + r] in `dtype`, whether or not the records are packed."""
    values, scales, shared = record_fields(records, rank)
    if scales is None:
        return records.to(dtype)
    out = records.new_empty(*records.shape[:-1], rank + shared.shape[-1], dtype=dtype)
    for n, tile in enumerate(out[..., :rank].split(TILE, -1)):
        torch.mul(values[..., n * TILE : (n + 1) * TILE].float(), scales[..., n, None], out=tile)
    out[..., rank:] = shared
    return out


def quantized(x: Tensor, scale_format: ScaleFormat) -> tuple[Tensor, Tensor]:
    """The bytes of x [T, n], and its scales [T]. A row that is not finite has a scale of NaN."""
    # In fp64, because a GPU would multiply by a rounded reciprocal.
    scales = (x.abs().amax(1).double() / E4M3_MAX).float().clamp_min(LEAST_SCALE[scale_format])
    if scale_format == "pow2_fp32":
        scales = scales.double().log2().ceil().exp2().float()
    scales = scales.masked_fill(scales.isinf(), torch.nan) * SHRINK[e4m3_of(x.device)]
    return e4m3_bytes(x / scales[:, None]), scales


def e4m3_bytes(x: Tensor) -> Tensor:
    dtype = e4m3_of(x.device)
    largest = E4M3_MAX / SHRINK[dtype]
    return x.clamp(-largest, largest).to(dtype).view(torch.uint8)
