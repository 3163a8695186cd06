"""The packed MLA record: `rank` e4m3 values, an fp32 scale for each 128 of them, then the shared
key in bf16. With rank 512 that is 656 bytes, or 528 without a shared key."""

from typing import Literal

import torch
from torch import Tensor

# pow2_fp32 rounds each scale up to a power of two, for readers that use only its exponent.
ScaleFormat = Literal["arbitrary_fp32", "pow2_fp32"]

TILE, E4M3_MAX = 128, 448.0
LEAST_SCALE: dict[ScaleFormat, float] = {"arbitrary_fp32": 2.0**-100, "pow2_fp32": 1e-4}


def record_bytes(rank: int, shared: int) -> int:
    return rank + rank // TILE * 4 + 2 * shared


def record_fields(cache: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the values, scales and shared keys of uint8 records [..., bytes]."""
    scales_end = record_bytes(rank, 0)
    return (
        cache.view(torch.float8_e4m3fn)[..., :rank],
        cache.view(torch.float32)[..., rank // 4 : scales_end // 4],
        cache.view(torch.bfloat16)[..., scales_end // 2 :],
    )
