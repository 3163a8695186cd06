"""Attention of single tokens over rows of a paged cache, for GQA and for MLA's latents.

A tile is the query heads that share a key. No launch depends on a length that the host knows.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_hip

from disagg_kernels import packing
from disagg_kernels.attention.keys import GqaCache
from disagg_kernels.attention.triton_softmax import FLOOR, accumulate, finish
from disagg_kernels.attention.triton_split import Split, row_lookup, share_of
from disagg_kernels.batch import Sequences
from disagg_kernels.indexer import Selection
from disagg_kernels.targets import target_of
from disagg_kernels.triton_common import (
    LOG2_E,
    cdiv,
    dot,
    dot_width,
    load_tile,
    multiprocessors,
    store_tile,
)
from disagg_kernels.triton_pdl import pdl_wait, with_pdl

SCALED_TILE = tl.constexpr(packing.TILE)


@triton.jit
def _apart(records, STRIDE: tl.constexpr):
    """Record offsets, hidden from Triton 3.6, which would give all the alignment of the first."""
    return tl.multiple_of(records * STRIDE, STRIDE & (0 - STRIDE))


@triton.jit
def _dequantized(values, scales_ptrs, valid, DIM: tl.constexpr):
    """values [rows, block] times the scale of each 128 of them."""
    WIDTH: tl.constexpr = min(SCALED_TILE, values.shape[1])
    TILES: tl.constexpr = values.shape[1] // WIDTH
    scales = load_tile(scales_ptrs, valid, (DIM + SCALED_TILE - 1) // SCALED_TILE, TILES)
    tiles = tl.reshape(values.to(tl.float32), (values.shape[0], TILES, WIDTH))
    return tl.reshape(tiles * scales[:, :, None], values.shape)


@with_pdl
@triton.jit(do_not_specialize=["table_stride", "tokens"])
def _attend_rows(
    q_ptr, q_shared_ptr, key_ptr, scales_ptr, shared_ptr, value_ptr, table_ptr, owners_ptr,
    limits_ptr, out_ptr, parts_ptr, lse_ptr, pieces_ptr,
    q_stride, q_head_stride, shared_stride, shared_head_stride, table_stride, tokens, scale, gain,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SHARED: tl.constexpr,
    RECORD: tl.constexpr, PAGE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_S: tl.constexpr,
):  # fmt: skip
    """Decode attention kernel.

    Keys, scales and shared keys are fields of records that are RECORD long, in the keys' type.
    Without values, the keys serve as values.
    """
    pdl_wait()
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILES: tl.constexpr = (GROUP + BLOCK_H - 1) // BLOCK_H
    EXTRA: tl.constexpr = 0 if owners_ptr is None else 1
    block, kv_head = tl.program_id(0) // (KV_HEADS * TILES), tl.program_id(0) // TILES % KV_HEADS
    members = tl.program_id(0) % TILES * BLOCK_H + tl.arange(0, BLOCK_H)
    heads, live = kv_head * GROUP + members, members < GROUP
    first_token, end_token, place, size = block, block + 1, 0, 0
    if parts_ptr is not None:
        blocks = tl.num_programs(0) // (KV_HEADS * TILES)
        first_token, end_token, place, size = share_of(
            limits_ptr, tokens, block, blocks, EXTRA, BLOCK_N
        )

    for number in range(first_token, end_token):
        token = tl.cast(number, tl.int64)
        q_ptrs = q_ptr + token * q_stride + heads.to(tl.int64) * q_head_stride
        q = load_tile(q_ptrs, live, DIM, BLOCK_D)
        if SHARED > 0:
            shared_ptrs = q_shared_ptr + token * shared_stride + heads * shared_head_stride
            q_shared = load_tile(shared_ptrs, live, SHARED, BLOCK_S)
        owner = token if owners_ptr is None else tl.load(owners_ptr + token).to(tl.int64)
        entries_ptr = table_ptr + owner * table_stride
        begin, end = 0, tl.load(limits_ptr + token) + EXTRA
        if parts_ptr is not None:
            tiles = tl.maximum(tl.cdiv(end, BLOCK_N), 1)
            pieces = (place + tiles - 1) // size - place // size + 1
            begin = tl.maximum(block * size - place, 0) * BLOCK_N
            end = tl.minimum(((block + 1) * size - place) * BLOCK_N, end)
            place += tiles

        peak = tl.full((BLOCK_H,), FLOOR, tl.float32)
        mass = tl.zeros((BLOCK_H,), tl.float32)
        total = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
        for base in range(begin, end, BLOCK_N):
            at = base + tl.arange(0, BLOCK_N)
            if owners_ptr is None:
                rows = tl.load(entries_ptr + at, at < end, other=-1)
            else:
                rows = tl.load(entries_ptr + at // PAGE, at < end, other=-1) * PAGE + at % PAGE
            valid, records = rows >= 0, rows.to(tl.int64) * KV_HEADS + kv_head
            keys = load_tile(key_ptr + _apart(records, RECORD), valid, DIM, BLOCK_D)
            if scales_ptr is not None:
                keys = _dequantized(keys, scales_ptr + _apart(records, RECORD // 4), valid, DIM)
            keys = keys.to(q.dtype)
            scores = dot(q, tl.trans(keys))
            if SHARED > 0:
                offsets = _apart(records, RECORD if scales_ptr is None else RECORD // 2)
                shared = load_tile(shared_ptr + offsets, valid, SHARED, BLOCK_S).to(q.dtype)
                scores = dot(q_shared, tl.trans(shared), scores)
            scores = tl.where(valid[None, :], scores, float("-inf"))
            values = keys
            if value_ptr is not None:
                values = load_tile(value_ptr + _apart(records, RECORD), valid, DIM, BLOCK_D).to(
                    q.dtype
                )
            peak, mass, total = accumulate(scores, scale * LOG2_E, values, peak, mass, total)

        output, lse = finish(peak, mass, total * gain)
        target_ptr = out_ptr + token * HEADS * DIM
        if parts_ptr is not None:
            slot = block + token
            if is_hip():  # Triton 3.6 cannot compile a choice between two pointers for AMD
                store_tile(
                    parts_ptr + (slot * HEADS + heads) * DIM, output, live & (pieces > 1), DIM
                )
            elif pieces > 1:
                target_ptr = parts_ptr + slot * HEADS * DIM
            tl.store(lse_ptr + slot * HEADS + heads, lse, live)
            tl.store(pieces_ptr + 2 * token, slot, begin == 0)
            tl.store(pieces_ptr + 2 * token + 1, pieces, begin == 0)
        whole = live
        if is_hip() and parts_ptr is not None:
            whole &= pieces == 1
        store_tile(target_ptr + heads * DIM, output, whole, DIM)


def attend_rows(
    q: Tensor,
    q_shared: Tensor | None,
    cache: GqaCache | Tensor,
    rows: Sequences | Selection,
    scale: float,
    out: Tensor,
) -> None:
    """Launches decode attention.

    q [T, H, d] against keys and values, or with q_shared [T, H, r] against MLA's records.
    Each token sees its whole sequence so far, or its selection.
    """
    tokens, heads, dim = q.shape
    shared = 0 if q_shared is None else q_shared.shape[2]
    q_shared = q_shared if q_shared is not None and shared else q
    fields: tuple[Tensor | None, ...]
    if isinstance(cache, GqaCache):
        keys, kv_heads = cache.keys, cache.keys.shape[2]
        fields = keys, None, None, cache.values
        scale, gain = scale * cache.key_scale, cache.value_scale
    else:
        keys, kv_heads, gain = cache, 1, 1.0
        fields = *packing.record_fields(cache, dim), None
    table, owners, limits = row_lookup(rows)

    group = heads // kv_heads
    block_h, block_n, stages = _tiling(q.device, q.dtype, group, dim)
    columns = kv_heads * cdiv(group, block_h)
    resident = multiprocessors(q.device) * (3 if dim <= 128 else 1)
    split = Split(out, max(1, resident // columns))
    _attend_rows[(columns * (split.blocks or tokens),)](
        q, q_shared, *fields, table, owners, limits, out, *split.workspace,
        *q.stride()[:2], *q_shared.stride()[:2], table.stride(0), tokens, scale, gain,
        heads, kv_heads, dim, shared, keys.shape[-1], keys.shape[1], block_h, block_n,
        dot_width(dim), dot_width(shared), num_warps=8 if block_h * dim > 8192 else 4,
        num_stages=stages,
    )  # fmt: skip
    split.merge()


@functools.cache
def _tiling(device: torch.device, dtype: torch.dtype, group: int, dim: int) -> tuple[int, int, int]:
    """BLOCK_H, BLOCK_N and stages."""
    if dtype.itemsize > 2:
        return 16, 16, 1
    if target_of(device).large_tiles:
        return min(64, dot_width(group)), 64, 2
    return (min(32, dot_width(group)), 32, 2) if dim <= 128 else (16, 32, 1)
