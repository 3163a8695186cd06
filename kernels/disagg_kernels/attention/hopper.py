"""Launches the prefill attention of hopper_flash.cuh."""

import math
from functools import cache

import torch
from torch import Tensor

from disagg_kernels.attention.keys import GqaCache, Keys, ReadHistory
from disagg_kernels.attention.triton_flash import history_pieces
from disagg_kernels.batch import Sequences
from disagg_kernels.cuda_program import (
    CudaProgram,
    addresses,
    aligned,
    refuse_if,
    struct,
    tensor_map,
)
from disagg_kernels.operation import require
from disagg_kernels.rounding import Activations, Rounded
from disagg_kernels.triton_common import multiprocessors

TILE, VALUE_DIM = 128, 128

Arguments = struct(
    maps="q keys shared_keys values",
    pointers="out lse starts counter rounded scales",
    ints="sequences slots heads group key_count q_head_stride key_head_stride value_head_stride "
    "scales_stride keeps",
    floats="scale",
)


def obstacle(dtype: torch.dtype, key_dim: int, value_dim: int) -> str | None:
    if dtype != torch.bfloat16 or key_dim not in (128, 192) or value_dim != VALUE_DIM:
        return f"it needs bfloat16, keys of 128 or 192 and values of {VALUE_DIM}"
    return None


def gqa_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: GqaCache,
    sequences: Sequences,
    scale: float,
    rounding: int | None = None,
) -> Activations:
    return attend_chunks(q, Keys(k, v), cache.reader(q.dtype), sequences, scale, rounding)


def attend_chunks(
    q: Tensor,
    own: Keys,
    read_history: ReadHistory,
    sequences: Sequences,
    scale: float,
    rounding: int | None = None,
) -> Activations:
    """One launch for the chunks against themselves, and one for each piece of history."""
    tokens, heads, dim = q.shape
    refuse_if(obstacle(q.dtype, dim, own.values.shape[2]))
    out = q.new_empty(tokens, heads, VALUE_DIM)
    lse = q.new_empty(tokens, heads, dtype=torch.float32)
    rounded = Rounded.empty(q, heads * VALUE_DIM, VALUE_DIM) if rounding == VALUE_DIM else None

    def launch(piece: Keys, starts: Tensor, queries: int, resume: bool, ends: list[bool]) -> None:
        """`ends` says of each sequence whether this is its last launch."""
        targets = (rounded.values, rounded.scales) if rounded and any(ends) else (None, None)
        keys, values, shared = piece
        shared = keys if shared is None or not shared.numel() else shared
        operands = q, keys, shared, values
        require(aligned(*operands), "every head must start on 16 bytes")
        program = _program(keys.shape[2], dim - keys.shape[2], resume)
        cluster = 1 + resume
        count, counter = len(starts) - 1, None if resume else starts.new_zeros(1)
        slots = (queries - 1) // (TILE * cluster) + count
        arguments = Arguments(
            tensor_map(q, TILE), *(tensor_map(x, TILE // cluster) for x in operands[1:]),
            *addresses(out, lse, starts, counter, *targets),
            count, slots, heads, heads // keys.shape[1], len(keys),
            q.stride(1), keys.stride(1), values.stride(1),
            rounded.scales.stride(1) if rounded else 0, not (rounded and all(ends)),
            scale * math.log2(math.e),
        )  # fmt: skip
        grid = min(slots * heads, multiprocessors(q.device) // cluster) * cluster, 1, 1
        program.launch(q.device, grid, arguments)

    launch(own, sequences.starts, tokens, False, [not cached for cached in sequences.cached])
    for n, (length, left) in enumerate(zip(sequences.lengths, sequences.cached, strict=True)):
        for piece in history_pieces(read_history, sequences, n):
            left -= len(piece.keys)
            launch(piece, sequences.starts[n : n + 2], length, True, [not left])
    return rounded or out


@cache
def _program(own_dim: int, shared_dim: int, resume: bool) -> CudaProgram:
    constants = dict(
        KEY_PANELS=own_dim // 64, SHARED_PANELS=shared_dim // 64, RESUME=resume, CLUSTER=1 + resume
    )
    sources = ("attention/hopper_flash.cuh",)
    return CudaProgram("flash_attention", sources, 384, 209 << 10, tuple(constants.items()))
