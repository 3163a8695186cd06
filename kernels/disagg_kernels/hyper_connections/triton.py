"""Hyper-connections in Triton.

A read is two launches. The first mixes the last output into the streams and projects them, a
slice of the hidden width to each program. The second adds those shares up; the norm, a scalar for
each token, is applied to the logits afterwards.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.hyper_connections import Connection, Mixing, Written
from disagg_kernels.triton_common import cdiv, dot, load_tile, sigmoid

BLOCK_T, SLICE, WARPS = 16, 128, 4
TOKEN_GROUPS = 64  # beyond these, a program reuses its slice of the projection for more tokens


@triton.jit(do_not_specialize=["tokens"])
def _advance(
    streams_ptr, output_ptr, write_ptr, carry_ptr, new_ptr, projection_ptr, shares_ptr, tokens,
    COUNT: tl.constexpr, HIDDEN: tl.constexpr, BLOCK_T: tl.constexpr, SLICE: tl.constexpr,
):  # fmt: skip
    """Mixes an output into the streams, and projects them.

    Without `output_ptr` it only projects, and without `projection_ptr` it only mixes.
    """
    LOGITS: tl.constexpr = COUNT * (COUNT + 2)
    BLOCK_L: tl.constexpr = max(16, triton.next_power_of_2(LOGITS))
    lanes, logits = tl.program_id(0) * SLICE + tl.arange(0, SLICE), tl.arange(0, BLOCK_L)
    weights = ()
    if projection_ptr is not None:
        for j in tl.static_range(COUNT):
            entries = (logits[None, :] * COUNT + j) * HIDDEN + lanes[:, None]
            valid = (logits[None, :] < LOGITS) & (lanes[:, None] < HIDDEN)
            weights += (tl.load(projection_ptr + entries, valid, 0.0),)  # type: ignore[assignment]
    for first in range(tl.program_id(1) * BLOCK_T, tokens, tl.num_programs(1) * BLOCK_T):
        numbers = first + tl.arange(0, BLOCK_T)
        token, real = numbers[:, None].to(tl.int64), numbers[:, None] < tokens
        streams = tl.minimum(numbers, tokens - 1) * COUNT  # each token's first
        inside, places = real & (lanes[None, :] < HIDDEN), token * COUNT * HIDDEN + lanes[None, :]
        if output_ptr is not None:
            output = tl.load(output_ptr + token * HIDDEN + lanes[None, :], inside)
            old = ()
            for i in tl.static_range(COUNT):
                old += (tl.load(streams_ptr + places + i * HIDDEN, inside),)  # type: ignore[assignment]
            for j in tl.static_range(COUNT):
                new = output * tl.load(write_ptr + streams + j)[:, None]
                for i in tl.static_range(COUNT):
                    new += old[i] * tl.load(carry_ptr + (streams + i) * COUNT + j)[:, None]
                tl.store(new_ptr + places + j * HIDDEN, new, inside)
        if projection_ptr is not None:
            # Read back from the cache: given `new`, Triton would mix in the product's layout.
            tl.debug_barrier()
            share = tl.zeros((BLOCK_T, BLOCK_L), tl.float32)
            for j in tl.static_range(COUNT):
                share = dot(tl.load(new_ptr + places + j * HIDDEN, inside, 0.0), weights[j], share)
            rows = token * tl.num_programs(0) + tl.program_id(0)
            tl.store(shares_ptr + rows * LOGITS + logits[None, :], share, real & (logits < LOGITS))


@triton.jit
def _read(
    streams_ptr, shares_ptr, base_ptr, scale_ptr, norm_ptr, x_ptr, write_ptr, carry_ptr,
    eps, norm_eps, COUNT: tl.constexpr, HIDDEN: tl.constexpr, SLICES: tl.constexpr,
    ROUNDS: tl.constexpr,
):  # fmt: skip
    BLOCK_S: tl.constexpr = triton.next_power_of_2(COUNT)
    BLOCK_H: tl.constexpr = triton.next_power_of_2(HIDDEN)
    LOGITS: tl.constexpr = COUNT * (COUNT + 2)
    BLOCK_L: tl.constexpr = triton.next_power_of_2(LOGITS)
    token = tl.program_id(0).to(tl.int64)
    numbers, lanes = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_H)
    real, slices = numbers < COUNT, tl.arange(0, triton.next_power_of_2(SLICES))
    stream_ptrs = streams_ptr + (token * COUNT + numbers) * HIDDEN
    streams = load_tile(stream_ptrs, real, HIDDEN, BLOCK_H).to(tl.float32)
    share_ptrs, each = shares_ptr + (token * SLICES + slices) * LOGITS, tl.arange(0, BLOCK_L)
    logits = tl.sum(load_tile(share_ptrs, slices < SLICES, LOGITS, BLOCK_L), 0)
    logits *= tl.load(scale_ptr + tl.minimum(each // COUNT, 2))
    base = tl.load(base_ptr + each, each < LOGITS, 0.0)
    shrink = tl.rsqrt(tl.sum(tl.sum(streams * streams, 0)) / (COUNT * HIDDEN) + norm_eps)
    logits = logits * shrink + base

    read = sigmoid(tl.gather(logits, numbers, 0)) + eps
    x = tl.sum(streams * read[:, None], 0)
    x *= tl.rsqrt(tl.sum(x * x) / HIDDEN + norm_eps) * tl.load(norm_ptr + lanes, lanes < HIDDEN)
    tl.store(x_ptr + token * HIDDEN + lanes, x, lanes < HIDDEN)
    write = 2 * sigmoid(tl.gather(logits, COUNT + numbers, 0))
    tl.store(write_ptr + token * COUNT + numbers, write, real)

    cells, square = numbers[:, None] * COUNT + numbers[None, :], real[:, None] & real[None, :]
    carry = tl.gather(logits, tl.reshape(tl.where(square, 2 * COUNT + cells, 0), (BLOCK_S**2,)), 0)
    carry = tl.where(real[None, :], tl.reshape(carry, (BLOCK_S, BLOCK_S)), float("-inf"))
    carry = tl.exp(carry - tl.max(carry, 1, keep_dims=True))
    carry = tl.where(square, carry / tl.sum(carry, 1, keep_dims=True) + eps, 0.0)
    carry /= tl.sum(carry, 0, keep_dims=True) + eps
    for _ in range(ROUNDS - 1):
        carry /= tl.sum(carry, 1, keep_dims=True) + eps
        carry /= tl.sum(carry, 0, keep_dims=True) + eps
    tl.store(carry_ptr + token * COUNT * COUNT + cells, carry, square)


def hyper_read(
    streams: Tensor,
    connection: Connection,
    norm_weight: Tensor,
    norm_eps: float,
    written: Written | None,
) -> tuple[Tensor, Mixing]:
    tokens, count, hidden = streams.shape
    slices = cdiv(hidden, SLICE)
    shares = streams.new_empty(tokens, slices, count * (count + 2), dtype=torch.float32)
    _launch_advance(streams, written, streams, connection.projection, shares)
    x = streams.new_empty(tokens, hidden)
    mixing = Mixing(shares.new_empty(tokens, count), shares.new_empty(tokens, count, count))
    _read[(tokens,)](
        streams, shares, connection.base, connection.scale, norm_weight, x, *mixing,
        connection.eps, norm_eps, count, hidden, slices, connection.sinkhorn_rounds, num_warps=8,
    )  # fmt: skip
    return x, mixing


def hyper_write(streams: Tensor, output: Tensor, mixing: Mixing) -> Tensor:
    new = torch.empty_like(streams)
    _launch_advance(streams, Written(output, mixing), new, None, None)
    return new


def _launch_advance(
    streams: Tensor,
    written: Written | None,
    new: Tensor,
    projection: Tensor | None,
    shares: Tensor | None,
) -> None:
    tokens, count, hidden = streams.shape
    mixed = (written.output, *written.mixing) if written else (None, None, None)
    grid = cdiv(hidden, SLICE), min(cdiv(tokens, BLOCK_T), TOKEN_GROUPS)
    _advance[grid](
        streams, *mixed, new, projection, shares, tokens, count, hidden, BLOCK_T, SLICE,
        num_warps=WARPS, num_stages=1,
    )  # fmt: skip
