"""Attention of single tokens over rows of a paged cache, for GQA and for MLA's latents.

A tile is the query heads that share a key. With few tokens, each one's rows are split over
several programs and merged afterwards. No launch depends on a length that the host knows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.attention.triton_softmax import FLOOR, accumulate, finish
from disagg_kernels.batch import Sequences
from disagg_kernels.indexer import Selection
from disagg_kernels.triton_common import (
    LOG2_E,
    dot,
    dot_width,
    load_tile,
    multiprocessors,
    store_tile,
)

MAX_SPLITS = 32


@triton.jit(do_not_specialize=["table_stride"])
def _attend_rows(
    q_ptr, q_shared_ptr, key_ptr, value_ptr, table_ptr, owners_ptr, limits_ptr, out_ptr, lse_ptr,
    q_stride, q_head_stride, shared_stride, shared_head_stride, table_stride, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SHARED: tl.constexpr,
    PAGE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_S: tl.constexpr,
):  # fmt: skip
    """With owners, `table` is a page table and `limits` are positions; without, `table` lists
    each token's rows and `limits` counts them. Without values, the keys serve as values."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILES: tl.constexpr = (GROUP + BLOCK_H - 1) // BLOCK_H
    token = (tl.program_id(0) // (KV_HEADS * TILES)).to(tl.int64)
    kv_head = tl.program_id(0) // TILES % KV_HEADS
    members = tl.program_id(0) % TILES * BLOCK_H + tl.arange(0, BLOCK_H)
    heads, live = kv_head * GROUP + members, members < GROUP
    q_ptrs = q_ptr + token * q_stride + heads.to(tl.int64) * q_head_stride
    q = load_tile(q_ptrs, live, DIM, BLOCK_D)
    if SHARED > 0:
        shared_ptrs = q_shared_ptr + token * shared_stride + heads * shared_head_stride
        q_shared = load_tile(shared_ptrs, live, SHARED, BLOCK_S)

    count = tl.load(limits_ptr + token)
    if owners_ptr is None:
        table_ptr += token * table_stride
    else:
        table_ptr += tl.load(owners_ptr + token).to(tl.int64) * table_stride
        count += 1
    split, splits = tl.program_id(1), tl.num_programs(1)
    share = tl.cdiv(count, splits * BLOCK_N) * BLOCK_N
    end = tl.minimum((split + 1) * share, count)

    peak = tl.full((BLOCK_H,), FLOOR, tl.float32)
    mass = tl.zeros((BLOCK_H,), tl.float32)
    total = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    for base in range(split * share, end, BLOCK_N):
        at = base + tl.arange(0, BLOCK_N)
        if owners_ptr is None:
            rows = tl.load(table_ptr + at, at < end, other=-1)
        else:
            rows = tl.load(table_ptr + at // PAGE, at < end, other=-1) * PAGE + at % PAGE
        valid = rows >= 0
        offsets = (rows.to(tl.int64) * KV_HEADS + kv_head) * (DIM + SHARED)
        keys = load_tile(key_ptr + offsets, valid, DIM, BLOCK_D)
        scores = dot(q, tl.trans(keys))
        if SHARED > 0:
            shared = load_tile(key_ptr + offsets + DIM, valid, SHARED, BLOCK_S)
            scores = dot(q_shared, tl.trans(shared), scores)
        scores = tl.where(valid[None, :], scores, float("-inf"))
        values = keys if value_ptr is None else load_tile(value_ptr + offsets, valid, DIM, BLOCK_D)
        peak, mass, total = accumulate(scores, scale * LOG2_E, values, peak, mass, total)

    output, lse = finish(peak, mass, total)
    places = (token * HEADS + heads) * splits + split
    store_tile(out_ptr + places * DIM, output, live, DIM)
    if lse_ptr is not None:
        tl.store(lse_ptr + places, lse, live)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts_ptr, lse_ptr, out_ptr, splits,
    DIM: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    place = tl.program_id(0).to(tl.int64)
    numbers, lanes = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_D)
    lse = tl.load(lse_ptr + place * splits + numbers, numbers < splits, other=float("-inf"))
    weights = tl.exp2(lse - tl.max(lse))
    parts = load_tile(parts_ptr + (place * splits + numbers) * DIM, numbers < splits, DIM, BLOCK_D)
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(out_ptr + place * DIM + lanes, merged, lanes < DIM)


def attend_rows(
    q: Tensor,
    q_shared: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    rows: Sequences | Selection,
    scale: float,
    out: Tensor,
) -> None:
    """key_cache is [pages, page, kv heads, d + r], for q [T, H, d] and q_shared [T, H, r].
    Each token sees its whole sequence so far, or its selection."""
    tokens, heads, dim = q.shape
    _, page, kv_heads, width = key_cache.shape
    q_shared = q_shared if q_shared is not None and width > dim else q
    if isinstance(rows, Selection):
        table, owners, limits = rows.rows, None, rows.counts
    else:
        table, owners, limits = rows.page_table, rows.owners, rows.positions

    group = heads // kv_heads
    if q.element_size() > 2:
        block_h, block_n, stages = 16, 16, 1
    else:
        block_h, block_n, stages = min(64, dot_width(group)), 64, 2
    programs = tokens * kv_heads * triton.cdiv(group, block_h)
    splits = max(1, min(MAX_SPLITS, multiprocessors(q.device) // programs))
    parts, lse = out, None
    if splits > 1:
        parts = q.new_empty(tokens, heads, splits, dim, dtype=torch.float32)
        lse = parts.new_empty(tokens, heads, splits)
    _attend_rows[(programs, splits)](
        q, q_shared, key_cache, value_cache, table, owners, limits, parts, lse,
        *q.stride()[:2], *q_shared.stride()[:2], table.stride(0), scale,
        heads, kv_heads, dim, width - dim, page, block_h, block_n, dot_width(dim),
        dot_width(width - dim), num_warps=8 if block_h * dim > 8192 else 4, num_stages=stages,
    )  # fmt: skip
    if splits > 1:
        _merge[(tokens * heads,)](parts, lse, out, splits, dim, MAX_SPLITS, dot_width(dim))
