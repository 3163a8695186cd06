"""Parallel scan over groups of KDA chunks, so that one sequence can fill the GPU.

A group is an affine map of the state, S -> S M + B. A first pass finds B (a walk from zero) and M
(a walk from the identity, with v = 0) for every group but a sequence's last. This scan replaces
each B with the true state after its group, and a second pass walks from those for the outputs.
No history is dropped.

The first group is walked from the stored state, so it needs no M. In its place goes a copy of
the stored state, which in the second pass the last group may overwrite before the first reads it.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.kda.triton_chunks import sequence_bounds
from disagg_kernels.targets import target_of
from disagg_kernels.triton_common import dot

BLOCK_ROWS = 16


@triton.jit
def _product(state, matrix, offset):
    """A product accurate to 16 bits, from three in bf16: the groups' errors would add up."""
    high_state, high_matrix = state.to(tl.bfloat16), matrix.to(tl.bfloat16)
    offset = dot((state - high_state).to(tl.bfloat16), high_matrix, offset)
    offset = dot(high_state, (matrix - high_matrix).to(tl.bfloat16), offset)
    return dot(high_state, high_matrix, offset)


@triton.jit(do_not_specialize=["groups", "group_chunks"])
def _scan(
    maps_ptr, starts_ptr, offsets_ptr, groups, group_chunks,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
    EXACT: tl.constexpr,
):  # fmt: skip
    head, sequence = tl.program_id(1), tl.program_id(2)
    _, _, _, chunks = sequence_bounds(starts_ptr, offsets_ptr, sequence, CHUNK)
    lanes = tl.arange(0, DIM)
    tile = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None] * DIM + lanes[None, :]
    maps_ptr += (sequence * groups * HEADS + head).to(tl.int64) * 2 * DIM * DIM
    state = tl.load(maps_ptr + tile)
    for group in range(1, tl.cdiv(chunks, group_chunks) - 1):
        map_ptr = maps_ptr + group * HEADS * 2 * DIM * DIM
        matrix = tl.load(map_ptr + (DIM + lanes[:, None]) * DIM + lanes[None, :])
        offset = tl.load(map_ptr + tile)
        state = dot(state, matrix, offset) if EXACT else _product(state, matrix, offset)
        tl.store(map_ptr + tile, state)


def new_maps(state_cache: Tensor, sequences: int, groups: int, dim: int) -> Tensor:
    """[sequences, groups, H, B or M, dim, dim]; empty for a single pass."""
    return state_cache.new_empty(
        sequences * (groups > 1), groups, state_cache.shape[1], 2, dim, dim
    )


def scan(
    maps: Tensor,
    cu_seqlens: Tensor,
    offsets: Tensor | None,
    chunk: int,
    group_chunks: int,
    exact: bool = False,
) -> None:
    sequences, groups, heads, _, _, dim = maps.shape
    _scan[(dim // BLOCK_ROWS, heads, sequences)](
        maps, cu_seqlens, offsets, groups, group_chunks, heads, dim, chunk, BLOCK_ROWS, exact,
        num_warps=8, num_stages=1 if exact else _stages(maps.device),
    )  # fmt: skip


@cache
def _stages(device: torch.device) -> int:
    return 2 if target_of(device).large_tiles else 1
