"""RoPE and the KV cache writes in Triton, one program a token."""

import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels import packing
from disagg_kernels.attention.keys import GqaCache
from disagg_kernels.rope import Rotation
from disagg_kernels.triton_common import load_tile, store_tile
from disagg_kernels.triton_packing import e4m3, quantized, scale_rule
from disagg_kernels.triton_pdl import pdl_wait, with_pdl

TILE = tl.constexpr(packing.TILE)


@triton.jit
def _rotate(
    source_ptr, target_ptr, head_stride, cos_ptr, sin_ptr, token, write,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Rotate WIDTH channels of each head. The target may be the source."""
    HALF: tl.constexpr = WIDTH // 2
    BLOCK_H: tl.constexpr = triton.next_power_of_2(HEADS)
    BLOCK: tl.constexpr = triton.next_power_of_2(HALF)
    heads, lanes = tl.arange(0, BLOCK_H), tl.arange(0, BLOCK)[None, :]
    valid, offsets = (heads < HEADS) & write, heads * head_stride
    cos = tl.load(cos_ptr + token * HALF + lanes, lanes < HALF)
    sin = tl.load(sin_ptr + token * HALF + lanes, lanes < HALF)
    if PAIRS:
        both = load_tile(source_ptr + offsets, valid, WIDTH, 2 * BLOCK)
        first, second = tl.split(tl.reshape(both, (BLOCK_H, BLOCK, 2)))
    else:
        first = load_tile(source_ptr + offsets, valid, HALF, BLOCK)
        second = load_tile(source_ptr + offsets + HALF, valid, HALF, BLOCK)
    first, second = first * cos - second * sin, second * cos + first * sin
    tl.debug_barrier()  # small tiles are loaded by several warps: none may see a rotated value
    if PAIRS:
        both_rotated = tl.reshape(tl.join(first, second), (BLOCK_H, 2 * BLOCK))
        store_tile(target_ptr + offsets, both_rotated, valid, WIDTH)
    else:
        store_tile(target_ptr + offsets, first, valid, HALF)
        store_tile(target_ptr + offsets + HALF, second, valid, HALF)


@triton.jit
def _copy(source_ptr, target_ptr, write, WIDTH: tl.constexpr, scale=None):
    lanes = tl.arange(0, triton.next_power_of_2(WIDTH))
    x = tl.load(source_ptr + lanes, lanes < WIDTH)
    if scale is not None:
        x = e4m3(x.to(tl.float32), scale, target_ptr.dtype.element_ty)
    tl.store(target_ptr + lanes, x, write & (lanes < WIDTH))


@triton.jit
def _pack(
    latent_ptr, values_ptr, scales_ptr, write,
    RANK: tl.constexpr, LEAST_SCALE: tl.constexpr, POW2: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (RANK + TILE - 1) // TILE
    tiles = tl.arange(0, triton.next_power_of_2(TILES))
    channels = tiles[:, None] * TILE + tl.arange(0, TILE)[None, :]
    x = tl.load(latent_ptr + channels, channels < RANK, other=0.0).to(tl.float32)
    values, scales = quantized(x, LEAST_SCALE, POW2, values_ptr.dtype.element_ty)
    tl.store(values_ptr + channels, values, (channels < RANK) & write)
    tl.store(scales_ptr + tiles, scales, (tiles < TILES) & write)


@with_pdl
@triton.jit
def _rope(
    x_ptr, cos_ptr, sin_ptr, token_stride, head_stride,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    x_ptr += token * token_stride
    _rotate(x_ptr, x_ptr, head_stride, cos_ptr, sin_ptr, token, True, HEADS, WIDTH, PAIRS)


@with_pdl
@triton.jit
def _mla_write(
    q_ptr, latent_ptr, key_ptr, cos_ptr, sin_ptr, latents_ptr, scales_ptr, keys_ptr, rows_ptr,
    q_stride, head_stride, latent_stride, key_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, RANK: tl.constexpr, SHARED: tl.constexpr,
    PAIRS: tl.constexpr, RECORD: tl.constexpr, LEAST_SCALE: tl.constexpr, POW2: tl.constexpr,
):  # fmt: skip
    """Rotates the query and writes one MLA record.

    The plural pointers are the fields of the cache's first record, which is RECORD long.
    """
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows_ptr + token).to(tl.int64)
    key_ptr += token * key_stride
    latent_ptr += token * latent_stride
    keys_ptr += row * (RECORD if scales_ptr is None else RECORD // 2)
    if cos_ptr is not None:
        q_ptr += token * q_stride + DIM - SHARED
        _rotate(q_ptr, q_ptr, head_stride, cos_ptr, sin_ptr, token, True, HEADS, SHARED, PAIRS)
        _rotate(key_ptr, keys_ptr, 0, cos_ptr, sin_ptr, token, row >= 0, 1, SHARED, PAIRS)
    elif SHARED > 0:
        _copy(key_ptr, keys_ptr, row >= 0, SHARED)
    if scales_ptr is None:
        _copy(latent_ptr, latents_ptr + row * RECORD, row >= 0, RANK)
    else:
        scales_ptr += row * (RECORD // 4)
        _pack(latent_ptr, latents_ptr + row * RECORD, scales_ptr, row >= 0, RANK, LEAST_SCALE, POW2)


@with_pdl
@triton.jit
def _gqa_write(
    q_ptr, k_ptr, v_ptr, cos_ptr, sin_ptr, key_cache_ptr, value_cache_ptr, rows_ptr,
    q_stride, k_stride, v_stride, key_scale, value_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTATED: tl.constexpr,
    PAIRS: tl.constexpr,
):  # fmt: skip
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows_ptr + token).to(tl.int64)
    q_ptr += token * q_stride
    k_ptr += token * k_stride
    _rotate(q_ptr, q_ptr, DIM, cos_ptr, sin_ptr, token, True, HEADS, ROTATED, PAIRS)
    _rotate(k_ptr, k_ptr, DIM, cos_ptr, sin_ptr, token, True, KV_HEADS, ROTATED, PAIRS)
    tl.debug_barrier()  # k is read back by other threads
    WIDTH: tl.constexpr = KV_HEADS * DIM
    _copy(k_ptr, key_cache_ptr + row * WIDTH, row >= 0, WIDTH, key_scale)
    _copy(v_ptr + token * v_stride, value_cache_ptr + row * WIDTH, row >= 0, WIDTH, value_scale)


def rope(x: Tensor, rotation: Rotation) -> None:
    cos, sin, pairs = rotation
    _rope[(len(x),)](x, cos, sin, x.stride(0), x.stride(1), x.shape[1], rotation.width, pairs)


def rope_cache_write(
    q: Tensor,
    latent: Tensor,
    shared_key: Tensor,
    rotation: Rotation | None,
    cache: Tensor,
    cache_rows: Tensor,
    scale_format: packing.ScaleFormat | None,
) -> None:
    cos, sin, pairs = rotation or (None, None, False)
    rank, (tokens, heads, dim) = latent.shape[1], q.shape
    _mla_write[(tokens,)](
        q, latent, shared_key, cos, sin, *packing.record_fields(cache, rank), cache_rows,
        q.stride(0), q.stride(1), latent.stride(0), shared_key.stride(0),
        heads, dim, rank, shared_key.shape[1], pairs, cache.shape[2],
        *scale_rule(scale_format),
    )  # fmt: skip


def gqa_cache_write(
    q: Tensor, k: Tensor, v: Tensor, rotation: Rotation, cache: GqaCache, cache_rows: Tensor
) -> None:
    scales = (cache.key_scale, cache.value_scale) if cache.quantized else (None, None)
    _gqa_write[(len(q),)](
        q, k, v, rotation.cos, rotation.sin, cache.keys, cache.values, cache_rows,
        q.stride(0), k.stride(0), v.stride(0), *scales,
        q.shape[1], k.shape[1], k.shape[2], rotation.width, rotation.pairs,
    )  # fmt: skip
