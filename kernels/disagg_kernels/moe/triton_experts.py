"""Experts as two grouped matrix products over (token, choice) pairs sorted by expert.

The grid is sized for the worst spread of pairs, and each program finds its own expert, so the
host never learns the counts.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from disagg_kernels.moe import Clamps, Limit, SoftLimits
from disagg_kernels.targets import target_of
from disagg_kernels.triton_common import cdiv, dot, load_tile, sigmoid
from disagg_kernels.triton_pdl import pdl_wait, with_pdl


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    bulk: bool = False  # Hopper's copy engine brings the weights


@triton.jit
def _soft(x, LIMIT: tl.constexpr):
    """LIMIT * tanh(x / LIMIT)."""
    return (sigmoid(x * (2 / LIMIT)) * 2 - 1) * LIMIT


@triton.jit
def activate(gate, up, LIMIT: tl.constexpr, GATE_LIMIT: tl.constexpr, SOFT_UP: tl.constexpr):
    if LIMIT is not None:
        MOST: tl.constexpr = LIMIT if GATE_LIMIT is None else GATE_LIMIT
        gate = tl.minimum(gate, MOST, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    if SOFT_UP is not None:
        up = _soft(up, SOFT_UP)
    if LIMIT is None and GATE_LIMIT is not None:
        opened = _soft(gate, GATE_LIMIT) * sigmoid(gate)
    else:
        opened = gate * sigmoid(gate)
    return opened * up


def limit_constants(limit: Limit) -> tuple[float | None, float | None, float | None]:
    """LIMIT, GATE_LIMIT and SOFT_UP. The gate's own limit is hard beside a LIMIT, else soft."""
    if isinstance(limit, Clamps):
        return limit.up, limit.gate, None
    return (None, *limit) if isinstance(limit, SoftLimits) else (limit, None, None)


@with_pdl
@triton.jit
def _swiglu(
    gate_up_ptr, out_ptr, WIDTH: tl.constexpr,
    LIMIT: tl.constexpr, GATE_LIMIT: tl.constexpr, SOFT_UP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    lanes = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up_ptr + token * 2 * WIDTH + lanes, lanes < WIDTH).to(tl.float32)
    up = tl.load(gate_up_ptr + (token * 2 + 1) * WIDTH + lanes, lanes < WIDTH).to(tl.float32)
    activated = activate(gate, up, LIMIT, GATE_LIMIT, SOFT_UP)
    tl.store(out_ptr + token * WIDTH + lanes, activated, lanes < WIDTH)


@with_pdl
@triton.jit(do_not_specialize=["pairs"])
def _group(experts_ptr, order_ptr, bounds_ptr, pairs, BLOCK: tl.constexpr):
    """A counting sort, one program an expert: its pairs go to order[bounds[e] : bounds[e + 1]]."""
    pdl_wait()
    expert = tl.program_id(0)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for base in range(0, pairs, BLOCK):
        at = base + tl.arange(0, BLOCK)
        earlier += (tl.load(experts_ptr + at, at < pairs, other=expert) < expert).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(bounds_ptr + expert, place)
    for base in range(0, pairs, BLOCK):
        at = base + tl.arange(0, BLOCK)
        mine = (tl.load(experts_ptr + at, at < pairs, other=-1) == expert).to(tl.int32)
        tl.store(order_ptr + place + tl.cumsum(mine, 0) - 1, at, mine != 0)
        place += tl.sum(mine)


@triton.jit
def find_tile(bounds_ptr, tile, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr):
    """The tile's expert (EXPERTS or more if there is none), and its range of sorted pairs."""
    numbers = tl.arange(0, triton.next_power_of_2(EXPERTS))
    firsts = tl.load(bounds_ptr + numbers, numbers < EXPERTS, other=0)
    ends = tl.load(bounds_ptr + numbers + 1, numbers < EXPERTS, other=0)
    tiles = tl.cdiv(ends - firsts, BLOCK_M)
    tile_ends = tl.cumsum(tiles, 0)
    expert = tl.sum((tile_ends <= tile).to(tl.int32))
    first = tl.sum(tl.where(numbers == expert, firsts + (tile - tile_ends + tiles) * BLOCK_M, 0))
    return expert.to(tl.int64), first, tl.sum(tl.where(numbers == expert, ends, 0))


@triton.jit
def _tile_product(
    x_ptr, matrix, out_ptr, order_ptr, weights_ptr, expert, first, end, left,
    ACTIVE: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    LIMIT: tl.constexpr, GATE_LIMIT: tl.constexpr, SOFT_UP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BULK: tl.constexpr,
):  # fmt: skip
    UP: tl.constexpr = weights_ptr is None
    PARTS: tl.constexpr = 2 if UP else 1  # gate and up alternate, so one wide product gives both
    OUTPUTS: tl.constexpr = BLOCK_N // PARTS
    places = first + tl.arange(0, BLOCK_M)
    live = places < end
    pairs = tl.load(order_ptr + places, live, other=0)
    x_ptrs = x_ptr + (pairs // ACTIVE if UP else places).to(tl.int64) * K
    top, lanes = PARTS * expert * N + left, tl.arange(0, BLOCK_N)
    real, rows = left + lanes // PARTS < N, top + lanes % PARTS * N + lanes // PARTS
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for base in range(0, K, BLOCK_K):
        depth = BLOCK_K if K % BLOCK_K == 0 else K - base
        x = load_tile(x_ptrs + base, live, depth, BLOCK_K)
        if BULK:  # rows past the expert's last reach only columns that are not stored
            tile = matrix.load([top.to(tl.int32), 0, base]).reshape(BLOCK_N, BLOCK_K)
        else:
            tile = load_tile(matrix + rows * K + base, real, depth, BLOCK_K)
        total = dot(x, tl.trans(tile), total)
    if UP:
        gate, up = tl.split(tl.reshape(total, (BLOCK_M, OUTPUTS, 2)))
        result, targets = activate(gate, up, LIMIT, GATE_LIMIT, SOFT_UP), places
    else:
        result, targets = total * tl.load(weights_ptr + pairs)[:, None], pairs
    columns = left + tl.arange(0, OUTPUTS)[None, :]
    out_ptrs = out_ptr + targets[:, None].to(tl.int64) * N + columns
    tl.store(out_ptrs, result, live[:, None] & (columns < N))


@with_pdl
@triton.jit
def _grouped_matmul(
    x_ptr, matrix, out_ptr, order_ptr, bounds_ptr, weights_ptr,
    EXPERTS: tl.constexpr, ACTIVE: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    LIMIT: tl.constexpr, GATE_LIMIT: tl.constexpr, SOFT_UP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BULK: tl.constexpr,
):  # fmt: skip
    """Grouped GEMM over sorted pairs.

    Without weights: tokens -> activations, in sorted order. With: activations -> each pair's
    weighted output, in the pairs' own order. `matrix` is a pointer, or with BULK a descriptor.
    """
    pdl_wait()
    OUTPUTS: tl.constexpr = BLOCK_N // 2 if weights_ptr is None else BLOCK_N
    column_tiles = tl.cdiv(N, OUTPUTS)
    expert, first, end = find_tile(bounds_ptr, tl.program_id(0) // column_tiles, EXPERTS, BLOCK_M)
    if expert >= EXPERTS:
        return
    left = tl.program_id(0) % column_tiles * OUTPUTS
    if BULK and end - first <= BLOCK_M // 2:  # an expert's last tile is often mostly padding
        _tile_product(
            x_ptr, matrix, out_ptr, order_ptr, weights_ptr, expert, first, end, left,
            ACTIVE, N, K, LIMIT, GATE_LIMIT, SOFT_UP, BLOCK_M // 2, BLOCK_N, BLOCK_K, BULK,
        )  # fmt: skip
    else:
        _tile_product(
            x_ptr, matrix, out_ptr, order_ptr, weights_ptr, expert, first, end, left,
            ACTIVE, N, K, LIMIT, GATE_LIMIT, SOFT_UP, BLOCK_M, BLOCK_N, BLOCK_K, BULK,
        )  # fmt: skip


@with_pdl
@triton.jit
def _combine(
    outputs_ptr, places_ptr, weights_ptr, addend_ptr, out_ptr,
    ACTIVE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    lanes = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if addend_ptr is not None:
        total += tl.load(addend_ptr + token * WIDTH + lanes, lanes < WIDTH)
    for choice in tl.static_range(ACTIVE):
        pair = token * ACTIVE + choice
        place = pair if places_ptr is None else tl.load(places_ptr + pair).to(tl.int64)
        live = (lanes < WIDTH) & (place >= 0)
        if weights_ptr is None:  # the rows are in the pairs' order, and `places` has their experts
            total += tl.load(outputs_ptr + pair * WIDTH + lanes, live, 0.0)
        else:
            weight = tl.load(weights_ptr + pair, place >= 0, 0.0)
            total += tl.load(outputs_ptr + place * WIDTH + lanes, live, 0.0) * weight
    tl.store(out_ptr + token * WIDTH + lanes, total, lanes < WIDTH)


def swiglu(gate_up: Tensor, limit: Limit) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    _swiglu[(tokens, cdiv(width, 1024))](gate_up, out, width, *limit_constants(limit), 1024)
    return out


def moe_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    limit: Limit,
    addend: Tensor | None,
) -> Tensor:
    count, hidden, width = down.shape
    pairs, active = experts.numel(), experts.shape[1]
    order, bounds = sort_pairs(experts, count)
    size = (pairs > 8 * count) + (pairs > 48 * count)
    tiling = _tilings(x.device, x.dtype)[size]
    tiles = min(pairs, pairs // tiling.m + count)
    activations, outputs = x.new_empty(pairs, width), x.new_empty(pairs, hidden)
    for source, matrix, target, scale in (
        (x, gate_up, activations, None),
        (activations, down, outputs, weights),
    ):
        described = _describe(matrix, target.shape[1], tiling) if tiling.bulk else None
        _grouped_matmul[(tiles * cdiv(matrix.shape[1], tiling.n),)](
            source, described or matrix, target, order, bounds, scale, count, active,
            target.shape[1], source.shape[1], *limit_constants(limit), tiling.m, tiling.n,
            tiling.k, described is not None, num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
    return combine(outputs, active, addend, x.dtype, experts)


def _describe(matrix: Tensor, outputs: int, tiling: Tiling) -> TensorDescriptor | None:
    """matrix [E, parts * outputs, K] as [rows, parts, K], where a gate's row has its up beside it.
    None if the copy engine cannot take it, since it needs rows on 16 bytes."""
    count, rows, depth = matrix.shape
    if matrix.data_ptr() % 16 or depth * matrix.itemsize % 16:
        return None
    parts = rows // outputs
    shape, strides = [(count - 1) * rows + outputs, parts, depth], [depth, outputs * depth, 1]
    return TensorDescriptor(matrix, shape, strides, [tiling.n // parts, parts, tiling.k])


def sort_pairs(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sorts pairs by expert: expert e's are order[bounds[e] : bounds[e + 1]]."""
    order, bounds = experts.new_empty(experts.numel()), experts.new_empty(count + 1)
    _group[(count + 1,)](experts, order, bounds, len(order), 4096, num_warps=8)
    return order, bounds


def combine(
    outputs: Tensor,
    active: int,
    addend: Tensor | None,
    dtype: torch.dtype,
    experts: Tensor | None = None,
) -> Tensor:
    """The sum of each token's rows of outputs [T * active, hidden], but for those of expert -1."""
    tokens, hidden = len(outputs) // active, outputs.shape[1]
    out = outputs.new_empty(tokens, hidden, dtype=dtype)
    _combine[(tokens, cdiv(hidden, 1024))](
        outputs, experts, None, addend, out, active, hidden, 1024
    )
    return out


def mix_rows(outputs: Tensor, places: Tensor, weights: Tensor, addend: Tensor | None) -> Tensor:
    """The weighted sum of the rows of `outputs` that places [T, active] name. -1 names none."""
    (tokens, active), hidden = places.shape, outputs.shape[1]
    out = outputs.new_empty(tokens, hidden)
    _combine[(tokens, cdiv(hidden, 1024))](
        outputs, places, weights, addend, out, active, hidden, 1024
    )
    return out


@cache
def _tilings(device: torch.device, dtype: torch.dtype) -> list[Tiling]:
    """Tilings of the grouped GEMM.

    For up to 8 pairs an expert, up to 48, and more. With few, the time goes to reading the
    weights, and one tile should hold all of an expert's.
    """
    if dtype.itemsize > 2:
        return [Tiling(16, 64, 32, 4, 1)] * 3
    if target_of(device).large_tiles:
        largest = Tiling(128, 256, 64, 8, 4, bulk=True)
        return [Tiling(16, 64, 256, 4, 3), Tiling(64, 128, 128, 4, 3), largest]
    return [Tiling(16, 64, 128, 4, 2), Tiling(64, 128, 64, 4, 2), Tiling(128, 128, 64, 8, 2)]
