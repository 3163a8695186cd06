"""Indexer key pooling and cache write in Triton, one program a token."""

import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.indexer import Pooling, hadamard_gain
from disagg_kernels.packing import ScaleFormat
from disagg_kernels.triton_common import load_tile, next_power_of_2, store_tile
from disagg_kernels.triton_packing import quantized, scale_rule
from disagg_kernels.triton_pdl import pdl_wait, with_pdl


@triton.jit
def _members(new_ptr, stride, pending_ptrs, tokens, start, valid, DIM, BLOCK_D: tl.constexpr):
    """A pool's inputs [pool, d]: from this step, or from `pending` if they came before it."""
    new = load_tile(new_ptr + tokens * stride, valid & (tokens >= start), DIM, BLOCK_D)
    old = load_tile(pending_ptrs, valid & (tokens < start), DIM, BLOCK_D)
    return tl.where((tokens >= start)[:, None], new, old).to(tl.float32)


@triton.jit
def _hadamard(x, DIM: tl.constexpr, STAGES: tl.constexpr):
    """The fast transform of x [1, d]. A stage puts neighbours' sums before their differences."""
    for _ in tl.static_range(STAGES):
        even, odd = tl.split(tl.reshape(x, (DIM // 2, 2)))
        x = tl.reshape(tl.trans(tl.join(even + odd, even - odd)), (1, DIM))
    return x


@with_pdl
@triton.jit(do_not_specialize=["table_stride"])
def _write(
    keys_ptr, logits_ptr, bias_ptr, pending_ptr, cache_ptr, scales_ptr, table_ptr, owners_ptr,
    positions_ptr, starts_ptr, slots_ptr, kept_ptr, keys_stride, logits_stride, table_stride,
    DIM: tl.constexpr, POOL: tl.constexpr, PER_PAGE: tl.constexpr, BLOCK_D: tl.constexpr,
    LEAST_SCALE: tl.constexpr, POW2: tl.constexpr, STAGES: tl.constexpr, GAIN: tl.constexpr,
):  # fmt: skip
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    sequence, position = tl.load(owners_ptr + token), tl.load(positions_ptr + token)
    if position < 0:
        return
    lanes = tl.arange(0, BLOCK_D)
    finishes = position % POOL == POOL - 1
    if logits_ptr is None:
        key = tl.load(keys_ptr + token * keys_stride + lanes, lanes < DIM, other=0.0)
    else:
        start, end = tl.load(starts_ptr + sequence), tl.load(starts_ptr + sequence + 1)
        members = tl.arange(0, POOL)
        slot = tl.load(slots_ptr + sequence).to(tl.int64)
        key_ptrs = pending_ptr + (slot * 2 * POOL + members) * DIM
        logit_ptrs = key_ptrs + POOL * DIM
        tokens, valid = token - (POOL - 1) + members, finishes & (members < POOL)
        keys = _members(keys_ptr, keys_stride, key_ptrs, tokens, start, valid, DIM, BLOCK_D)
        logits = _members(logits_ptr, logits_stride, logit_ptrs, tokens, start, valid, DIM, BLOCK_D)
        logits += load_tile(bias_ptr + members * DIM, valid, DIM, BLOCK_D)
        weights = tl.exp(logits - tl.max(logits, 0)[None, :])
        key = tl.sum(weights * keys, 0) / tl.sum(weights, 0)

        # Only the last token of the sequence's first pool can have read `pending`: it writes too.
        if token - position % POOL <= start and (finishes or token == end - 1):
            kept_end = start + tl.load(kept_ptr + sequence)
            tokens = kept_end - (position + kept_end - token) % POOL + members
            valid = (tokens >= start) & (tokens < kept_end)
            keys_left = load_tile(keys_ptr + tokens * keys_stride, valid, DIM, BLOCK_D)
            logits_left = load_tile(logits_ptr + tokens * logits_stride, valid, DIM, BLOCK_D)
            tl.debug_barrier()
            store_tile(key_ptrs, keys_left, valid, DIM)
            store_tile(logit_ptrs, logits_left, valid, DIM)
    entry = position // POOL
    page = tl.load(table_ptr + sequence * table_stride + entry // PER_PAGE).to(tl.int64)
    row = page * PER_PAGE + entry % PER_PAGE + tl.arange(0, 1)
    stored = key.to(keys_ptr.dtype.element_ty)[None, :]
    if scales_ptr is not None:
        E4M3: tl.constexpr = cache_ptr.dtype.element_ty
        rotated = _hadamard(stored.to(tl.float32), BLOCK_D, STAGES) * GAIN
        stored, scales = quantized(rotated, LEAST_SCALE, POW2, E4M3)
        tl.store(scales_ptr + row, scales, finishes)
    store_tile(cache_ptr + row * DIM, stored, tl.broadcast_to(finishes, (1,)), DIM)


def index_cache_write(
    keys: Tensor,
    pooling: Pooling | None,
    cache: Tensor,
    sequences: Sequences,
    key_scales: Tensor | None,
    scale_format: ScaleFormat | None,
    rotate: bool,
) -> None:
    logits, bias, pending = pooling or (None, None, None)
    dim = keys.shape[1]
    rotation = (dim.bit_length() - 1, hadamard_gain(dim)) if rotate else (0, 1.0)
    _write[(len(keys),)](
        keys, logits, bias, pending, cache, key_scales, sequences.page_table, sequences.owners,
        sequences.positions, sequences.starts, sequences.slots, sequences.kept,
        keys.stride(0), pooling.logits.stride(0) if pooling else 0, sequences.page_table.stride(0),
        dim, len(pooling.bias) if pooling else 1, cache.shape[1],
        next_power_of_2(dim), *scale_rule(scale_format), *rotation, num_warps=1,
    )  # fmt: skip
