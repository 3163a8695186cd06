"""MLA's rotation and cache write with AITER's fused Triton kernel."""

import torch
from aiter.ops.triton.fusions.fused_kv_cache import fused_qk_rope_cat_and_cache_mla
from torch import Tensor

from disagg_kernels.packing import ScaleFormat
from disagg_kernels.rope import Rotation

CALL_TOKENS = 2048  # bounds its wide output, whose offsets are 32-bit


def obstacle(
    dtype: torch.dtype, rank: int, shared: int, pairs: bool | None, scales: ScaleFormat | None
) -> str | None:
    if scales:
        return "it cannot write a packed cache"
    if pairs is None:
        return "this model's shared key is not rotated"
    if dtype != torch.bfloat16 or rank.bit_count() != 1 or shared.bit_count() != 1:
        return "it needs bfloat16, and a latent and a shared key that are powers of two"
    return None


def rope_cache_write(
    q: Tensor,
    latent: Tensor,
    shared_key: Tensor,
    rotation: Rotation | None,
    cache: Tensor,
    cache_rows: Tensor,
    scale_format: ScaleFormat | None,
) -> None:
    assert rotation
    rotated, numbers = q[..., -rotation.width :], torch.arange(len(q), device=q.device)
    unscaled = q.new_ones(1, dtype=torch.float32)
    for tokens in (slice(first, first + CALL_TOKENS) for first in range(0, len(q), CALL_TOKENS)):
        latents = latent[tokens, None]
        # It returns a new query, behind an absorbed one that it only copies. Ours is not absorbed
        # yet, so the latent stands in for that.
        joined, *_ = fused_qk_rope_cat_and_cache_mla(
            q_nope=latents.expand(-1, q.shape[1], -1),
            q_pe=rotated[tokens],
            k_nope=latents,
            k_pe=shared_key[tokens, None],
            kv_cache=cache.view(-1, 1, cache.shape[2]),
            slot_mapping=cache_rows[tokens],
            pos=numbers[tokens],  # the tables have a row for each token, not for each position
            cos=rotation.cos,
            sin=rotation.sin,
            k_scale=unscaled,
            is_neox=not rotation.pairs,
        )
        rotated[tokens] = joined[..., -rotation.width :]
