"""Causal convolution in Triton.

One launch. Most programs take a tile of tokens whose taps all lie in x. One more for each
sequence takes its first tokens and then advances its history, so no other touches the history.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.triton_common import cdiv, sigmoid
from disagg_kernels.triton_pdl import pdl_wait, with_pdl

BLOCK_TOKENS, BLOCK_CHANNELS = 16, 256


@triton.jit
def _input_at(x_ptrs, history_ptrs, index, valid, cached, x_stride, CHANNELS, TAPS):
    """Input `index` of a sequence; negative indices reach into its history."""
    new = tl.load(x_ptrs + index * x_stride, valid & (index >= 0), other=0.0)
    old_ptrs = history_ptrs + (cached + index) % (TAPS - 1) * CHANNELS
    old = tl.load(old_ptrs, valid & (index < 0) & (cached + index >= 0), other=0.0)
    return tl.where(index >= 0, new, old)


@triton.jit
def conv_at(
    x_ptrs, history_ptrs, weight_ptrs, index, valid, cached, x_stride,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    total = tl.zeros(valid.shape, tl.float32)
    weight_ptrs = tl.broadcast_to(weight_ptrs, valid.shape)
    for tap in tl.static_range(TAPS):
        at = index - (TAPS - 1) + tap
        x = _input_at(x_ptrs, history_ptrs, at, valid, cached, x_stride, CHANNELS, TAPS)
        total += x.to(tl.float32) * tl.load(weight_ptrs + tap * CHANNELS, valid, other=0.0)
    return total * sigmoid(total)


@triton.jit
def advance_history(
    x_ptrs, history_ptrs, valid, length, cached, x_stride,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr,
):  # fmt: skip
    """Updates the convolution state. Pointers and `valid` are [1, channels]."""
    rows = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
    at = length - 1 - rows
    valid = valid & (rows < TAPS - 1) & (at >= 0)
    latest = tl.load(x_ptrs + at * x_stride, valid)
    tl.debug_barrier()  # every thread has read the old history
    tl.store(history_ptrs + (cached + at) % (TAPS - 1) * CHANNELS, latest, valid)


@with_pdl
@triton.jit(do_not_specialize=["tokens"])
def _conv(
    x_ptr, weight_ptr, history_ptr, out_ptr, starts_ptr, owners_ptr, slots_ptr, positions_ptr,
    x_stride, tokens,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    pdl_wait()
    channel_blocks = tl.cdiv(CHANNELS, BLOCK_C)
    tile = tl.program_id(0) // channel_blocks
    channels = (tl.program_id(0) % channel_blocks * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    in_width = channels < CHANNELS
    sequence = tile - tl.cdiv(tokens, BLOCK_T)
    if sequence < 0:
        rows = (tile * BLOCK_T + tl.arange(0, BLOCK_T))[:, None].to(tl.int64)
        total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
        for tap in tl.static_range(TAPS):
            at = rows - (TAPS - 1) + tap
            inside = (at >= 0) & (at < tokens) & in_width
            x = tl.load(x_ptr + at * x_stride + channels, inside, other=0.0)
            weight = tl.load(weight_ptr + tap * CHANNELS + channels, in_width)
            total += x.to(tl.float32) * weight
        first = tl.load(starts_ptr + tl.load(owners_ptr + rows, rows < tokens, other=0))
        interior = (rows < tokens) & (rows - first >= TAPS - 1) & in_width
        tl.store(out_ptr + rows * CHANNELS + channels, total * sigmoid(total), interior)
    else:
        start = tl.load(starts_ptr + sequence).to(tl.int64)
        length = tl.load(starts_ptr + sequence + 1) - start
        slot = tl.load(slots_ptr + sequence).to(tl.int64)
        cached = tl.load(positions_ptr + start)
        x_ptrs = x_ptr + start * x_stride + channels
        history_ptrs = history_ptr + slot * (TAPS - 1) * CHANNELS + channels
        index = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
        edge = (index < TAPS - 1) & (index < length) & in_width
        y = conv_at(
            x_ptrs, history_ptrs, weight_ptr + channels, index, edge, cached, x_stride,
            CHANNELS, TAPS,
        )  # fmt: skip
        tl.store(out_ptr + (start + index) * CHANNELS + channels, tl.where(slot < 0, 0.0, y), edge)
        advance_history(
            x_ptrs, history_ptrs, in_width & (slot >= 0), length, cached, x_stride, CHANNELS, TAPS
        )


def conv(x: Tensor, weight: Tensor, history: Tensor, sequences: Sequences) -> Tensor:
    tokens, channels = x.shape
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    tiles = cdiv(tokens, BLOCK_TOKENS) + len(sequences)
    _conv[(tiles * cdiv(channels, BLOCK_CHANNELS),)](
        x, weight, history, out, sequences.starts, sequences.owners, sequences.slots,
        sequences.positions, x.stride(0), tokens,
        channels, len(weight), BLOCK_TOKENS, BLOCK_CHANNELS,
    )  # fmt: skip
    return out
