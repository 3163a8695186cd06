"""cuBLAS projects the raw streams; the norm, a scalar for each token, is applied afterwards."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.hyper import Connection, Mixing
from disagg_kernels.triton_common import load_tile, sigmoid

BLOCK_WRITE = 1024


@triton.jit
def _read(
    streams_ptr, logits_ptr, base_ptr, scale_ptr, norm_ptr, x_ptr, write_ptr, carry_ptr,
    eps, norm_eps, COUNT: tl.constexpr, HIDDEN: tl.constexpr, ROUNDS: tl.constexpr,
):  # fmt: skip
    BLOCK_S: tl.constexpr = triton.next_power_of_2(COUNT)
    BLOCK_H: tl.constexpr = triton.next_power_of_2(HIDDEN)
    token = tl.program_id(0).to(tl.int64)
    numbers, lanes = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_H)
    real = numbers < COUNT
    stream_ptrs = streams_ptr + (token * COUNT + numbers) * HIDDEN
    streams = load_tile(stream_ptrs, real, HIDDEN, BLOCK_H).to(tl.float32)
    shrink = tl.rsqrt(tl.sum(tl.sum(streams * streams, 0)) / (COUNT * HIDDEN) + norm_eps)
    logits_ptr += token * COUNT * (COUNT + 2)

    read = sigmoid(_logits(logits_ptr, base_ptr, numbers, real, shrink * tl.load(scale_ptr))) + eps
    x = tl.sum(streams * read[:, None], 0)
    x *= tl.rsqrt(tl.sum(x * x) / HIDDEN + norm_eps) * tl.load(norm_ptr + lanes, lanes < HIDDEN)
    tl.store(x_ptr + token * HIDDEN + lanes, x, lanes < HIDDEN)

    write = _logits(logits_ptr, base_ptr, COUNT + numbers, real, shrink * tl.load(scale_ptr + 1))
    tl.store(write_ptr + token * COUNT + numbers, 2 * sigmoid(write), real)

    cells, square = numbers[:, None] * COUNT + numbers[None, :], real[:, None] & real[None, :]
    carry = _logits(
        logits_ptr, base_ptr, 2 * COUNT + cells, square, shrink * tl.load(scale_ptr + 2)
    )
    carry = tl.where(real[None, :], carry, float("-inf"))
    carry = tl.exp(carry - tl.max(carry, 1, keep_dims=True))
    carry = tl.where(square, carry / tl.sum(carry, 1, keep_dims=True) + eps, 0.0)
    carry /= tl.sum(carry, 0, keep_dims=True) + eps
    for _ in range(ROUNDS - 1):
        carry /= tl.sum(carry, 1, keep_dims=True) + eps
        carry /= tl.sum(carry, 0, keep_dims=True) + eps
    tl.store(carry_ptr + token * COUNT * COUNT + cells, carry, square)


@triton.jit
def _logits(logits_ptr, base_ptr, at, valid, scale):
    return tl.load(logits_ptr + at, valid, other=0.0) * scale + tl.load(base_ptr + at, valid, 0.0)


@triton.jit
def _write(
    streams_ptr, output_ptr, write_ptr, carry_ptr, out_ptr,
    COUNT: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    lanes = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = lanes < HIDDEN
    output = tl.load(output_ptr + token * HIDDEN + lanes, inside).to(tl.float32)
    old = ()
    for i in tl.static_range(COUNT):
        stream = tl.load(streams_ptr + (token * COUNT + i) * HIDDEN + lanes, inside)
        old += (stream,)  # type: ignore[assignment]
    for j in tl.static_range(COUNT):
        new = output * tl.load(write_ptr + token * COUNT + j)
        for i in tl.static_range(COUNT):
            new += old[i] * tl.load(carry_ptr + (token * COUNT + i) * COUNT + j)
        tl.store(out_ptr + (token * COUNT + j) * HIDDEN + lanes, new, inside)


def hyper_read(
    streams: Tensor, connection: Connection, norm_weight: Tensor, norm_eps: float
) -> tuple[Tensor, Mixing]:
    tokens, count, hidden = streams.shape
    flat, projection = streams.flatten(1), connection.projection.T
    if streams.dtype == torch.float32:
        logits = flat @ projection
    else:
        logits = torch.mm(flat, projection, out_dtype=torch.float32)
    x = streams.new_empty(tokens, hidden)
    mixing = Mixing(logits.new_empty(tokens, count), logits.new_empty(tokens, count, count))
    _read[(tokens,)](
        streams, logits, connection.base, connection.scale, norm_weight, x, *mixing,
        connection.eps, norm_eps, count, hidden, connection.sinkhorn_rounds, num_warps=8,
    )  # fmt: skip
    return x, mixing


def hyper_write(streams: Tensor, output: Tensor, mixing: Mixing) -> Tensor:
    tokens, count, hidden = streams.shape
    out = torch.empty_like(streams)
    _write[(tokens, triton.cdiv(hidden, BLOCK_WRITE))](
        streams, output, *mixing, out, count, hidden, BLOCK_WRITE
    )
    return out
