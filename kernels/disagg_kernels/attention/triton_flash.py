"""Flash attention for prefill, in Triton.

Prefill attention in bounded memory: every chunk against itself in one ragged launch, then
against its history a piece at a time, each piece resuming the softmax where the last left it.
"""

from collections.abc import Iterator
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.attention.keys import Keys, ReadHistory
from disagg_kernels.attention.triton_softmax import FLOOR, accumulate, finish
from disagg_kernels.batch import Sequences
from disagg_kernels.targets import target_of
from disagg_kernels.triton_common import LOG2_E, cdiv, dot, dot_width, load_tile, store_tile

PIECE_TOKENS = 8192
FOLD_ROWS = 16


@triton.jit
def _attend(
    q, q_shared, k_ptr, shared_ptr, v_ptr, k_stride, shared_stride, v_stride, queries, first, end,
    scale, peak, mass, total,
    DIM: tl.constexpr, SHARED: tl.constexpr, V_DIM: tl.constexpr, BLOCK_N: tl.constexpr,
    EDGE: tl.constexpr,
):  # fmt: skip
    """Accumulates attention over a range of keys.

    Keys [first, end). Only at the EDGE can a key be past the end, or past its query.
    """
    for base in range(first, end, BLOCK_N):
        keys = base + tl.arange(0, BLOCK_N)
        valid = keys < end if EDGE else tl.full((BLOCK_N,), True, tl.int1)
        rows = keys.to(tl.int64)
        scores = dot(q, tl.trans(load_tile(k_ptr + rows * k_stride, valid, DIM, q.shape[1])))
        if SHARED > 0:
            shared = load_tile(shared_ptr + rows * shared_stride, valid, SHARED, q_shared.shape[1])
            scores = dot(q_shared, tl.trans(shared), scores)
        if EDGE:
            visible = valid[None, :] & (keys[None, :] <= queries[:, None])
            scores = tl.where(visible, scores, float("-inf"))
        values = load_tile(v_ptr + rows * v_stride, valid, V_DIM, total.shape[1])
        peak, mass, total = accumulate(scores, scale, values, peak, mass, total)
    return peak, mass, total


@triton.jit(
    do_not_specialize=["history", "skip_block"],
    do_not_specialize_on_alignment=["starts_ptr", "lse_ptr"],
)
def _flash(
    q_ptr, k_ptr, shared_ptr, v_ptr, out_ptr, lse_ptr, starts_ptr,
    q_stride, q_head_stride, k_stride, k_head_stride, shared_stride, v_stride, v_head_stride,
    history, skip_block, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, SHARED: tl.constexpr,
    V_DIM: tl.constexpr, RESUME: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    head, sequence = tl.program_id(1), tl.program_id(2)
    start = tl.load(starts_ptr + sequence)
    length = tl.load(starts_ptr + sequence + 1) - start
    top = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_M  # the longest rows start first
    if top >= length or (skip_block > 0 and top < length - length % tl.maximum(skip_block, 1)):
        return
    queries = top + tl.arange(0, BLOCK_M)
    valid, tokens = queries < length, (start + queries).to(tl.int64)
    q_ptrs = q_ptr + tokens * q_stride + head * q_head_stride
    q = load_tile(q_ptrs, valid, DIM, BLOCK_D)
    q_shared = load_tile(q_ptrs + DIM, valid, SHARED, BLOCK_S)
    out_ptrs, lse_ptrs = out_ptr + (tokens * HEADS + head) * V_DIM, lse_ptr + tokens * HEADS + head
    k_ptr += head // GROUP * k_head_stride
    v_ptr += head // GROUP * v_head_stride
    if RESUME:
        peak = tl.load(lse_ptrs, valid, other=0.0)
        mass = tl.full((BLOCK_M,), 1.0, tl.float32)
        total = load_tile(out_ptrs, valid, V_DIM, BLOCK_V).to(tl.float32)
        edge, end = history // BLOCK_N * BLOCK_N, history
        queries += history
    else:
        peak = tl.full((BLOCK_M,), FLOOR, tl.float32)
        mass = tl.zeros((BLOCK_M,), tl.float32)
        total = tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
        edge, end = top, tl.minimum(top + BLOCK_M, length)
        k_ptr += start.to(tl.int64) * k_stride
        v_ptr += start.to(tl.int64) * v_stride
        shared_ptr += start.to(tl.int64) * shared_stride
    for EDGE in tl.static_range(2):
        peak, mass, total = _attend(
            q, q_shared, k_ptr, shared_ptr, v_ptr, k_stride, shared_stride, v_stride, queries,
            edge if EDGE else 0, end if EDGE else edge, scale * LOG2_E, peak, mass, total,
            DIM, SHARED, V_DIM, BLOCK_N, EDGE,
        )  # fmt: skip
    output, lse = finish(peak, mass, total)
    store_tile(out_ptrs, output, valid, V_DIM)
    tl.store(lse_ptrs, lse, valid)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["lse_ptr"])
def _fold(
    out_ptr, lse_ptr, new_ptr, new_lse_ptr, tokens,
    HEADS: tl.constexpr, V_DIM: tl.constexpr, FIRST: tl.constexpr, BLOCK_R: tl.constexpr,
    BLOCK_V: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)  # token * HEADS + head
    valid, offsets = rows < tokens * HEADS, rows.to(tl.int64) * V_DIM
    output = load_tile(new_ptr + offsets, valid, V_DIM, BLOCK_V).to(tl.float32)
    lse = tl.load(new_lse_ptr + rows % HEADS * tokens + rows // HEADS, valid, other=0.0) * LOG2_E
    if not FIRST:
        old_lse = tl.load(lse_ptr + rows, valid, other=0.0)
        old = load_tile(out_ptr + offsets, valid, V_DIM, BLOCK_V)
        peak = tl.maximum(lse, old_lse)
        weight, old_weight = tl.exp2(lse - peak), tl.exp2(old_lse - peak)
        total = output * weight[:, None] + old * old_weight[:, None]
        output, lse = finish(peak, weight + old_weight, total)
        tl.debug_barrier()  # every warp has read the old sums
    store_tile(out_ptr + offsets, output, valid, V_DIM)
    tl.store(lse_ptr + rows, lse, valid)


class Partial:
    """The attention of q [T, H, d] over the keys that it has been shown so far.

    With `skip_block`, each sequence's leading whole blocks of queries are left to `fold`.
    """

    def __init__(self, q: Tensor, value_dim: int, scale: float) -> None:
        self._q, self._scale = q, scale
        self.out = q.new_empty(*q.shape[:2], value_dim)
        self._lse = q.new_empty(q.shape[:2], dtype=torch.float32)

    def begin(self, own: Keys, sequences: Sequences, skip_block: int = 0) -> None:
        self._launch(own, sequences.starts, max(sequences.lengths), skip_block, resume=False)

    def resume(self, piece: Keys, sequences: Sequences, n: int, skip_block: int = 0) -> None:
        starts = sequences.starts[n : n + 2]
        self._launch(piece, starts, sequences.lengths[n], skip_block, resume=True)

    def fold(self, tokens: slice, out: Tensor, lse: Tensor, first: bool) -> None:
        """Take in a result computed elsewhere, with its natural log-sum-exp [H, tokens]."""
        count, heads, dim = out.shape
        _fold[(cdiv(count * heads, FOLD_ROWS),)](
            self.out[tokens], self._lse[tokens], out, lse, count, heads, dim, first, FOLD_ROWS,
            dot_width(dim),
        )  # fmt: skip

    def _launch(
        self, piece: Keys, starts: Tensor, longest: int, skip_block: int, resume: bool
    ) -> None:
        q, (keys, values, shared) = self._q, piece
        shared_dim = 0 if shared is None else shared.shape[1]
        shared = shared if shared is not None and shared_dim else keys
        heads, dim, v_dim = q.shape[1], q.shape[2] - shared_dim, values.shape[2]
        block_m, block_n, warps, stages = _tiling(q.device, q.dtype, dim, shared_dim, v_dim)
        _flash[(cdiv(longest, block_m), heads, len(starts) - 1)](
            q, keys, shared, values, self.out, self._lse, starts,
            *q.stride()[:2], *keys.stride()[:2], shared.stride(0), *values.stride()[:2],
            len(keys), skip_block, self._scale, heads, heads // keys.shape[1], dim, shared_dim,
            v_dim, resume, block_m, block_n, dot_width(dim), dot_width(shared_dim),
            dot_width(v_dim), num_warps=warps, num_stages=stages,
        )  # fmt: skip


@cache
def _tiling(
    device: torch.device, dtype: torch.dtype, dim: int, shared_dim: int, v_dim: int
) -> tuple[int, int, int, int]:
    """BLOCK_M, BLOCK_N, warps and stages."""
    row_bytes = (dot_width(dim) + shared_dim + dot_width(v_dim)) * dtype.itemsize
    if target_of(device).large_tiles:
        return (32, 32, 4, 1) if dtype.itemsize > 2 else (128, 64, 8, 3 if row_bytes <= 640 else 1)
    return (16, 16, 4, 1) if dtype.itemsize > 2 else (64, 32, 4, 2 if row_bytes <= 640 else 1)


def history_pieces(read_history: ReadHistory, sequences: Sequences, n: int) -> Iterator[Keys]:
    cached = sequences.cached[n]
    for start in range(0, cached, PIECE_TOKENS):
        yield read_history(sequences.page_table[n], start, min(start + PIECE_TOKENS, cached))


def attend_chunks(
    q: Tensor, own: Keys, read_history: ReadHistory, sequences: Sequences, scale: float
) -> Tensor:
    partial = Partial(q, own.values.shape[2], scale)
    partial.begin(own, sequences)
    for n in range(len(sequences)):
        for piece in history_pieces(read_history, sequences, n):
            partial.resume(piece, sequences, n)
    return partial.out
