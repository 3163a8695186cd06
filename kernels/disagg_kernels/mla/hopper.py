"""Launches the absorbed-MLA kernels, for dense and for sparse attention."""

import math
from functools import cache

import torch
from torch import Tensor

from disagg_kernels.attention.triton_split import Split, row_lookup
from disagg_kernels.batch import Sequences
from disagg_kernels.cuda_program import CudaProgram, addresses, aligned, refuse_if, struct
from disagg_kernels.indexer import Selection
from disagg_kernels.operation import require
from disagg_kernels.triton_common import multiprocessors

RANK, HEAD_TILE = 512, 64
_SOURCES = "hopper_share.cuh", "mla/hopper_arguments.cuh"
FEW_HEADS, FEW_HEADS_BLOCKS, FEW_TILE = 16, 2, 32  # of hopper_few_heads.cuh, on each multiprocessor

Arguments = struct(
    pointers="q_latent q_shared cache table owners limits pages out parts lse pieces",
    int64s="q_stride q_head_stride shared_stride shared_head_stride table_stride",
    ints="tokens heads page_shift moved_shift",
    floats="scale",
)


def obstacle(dtype: torch.dtype, rank: int, shared: int) -> str | None:
    if dtype != torch.bfloat16 or rank != RANK or shared not in (0, 64):
        return f"it needs bfloat16, latents of {RANK} and a shared key of 64 or none"
    return None


def attend(
    q_latent: Tensor,
    q_shared: Tensor,
    cache: Tensor,
    rows: Sequences | Selection,
    scale: float,
    out: Tensor,
    pages: Tensor | None = None,
    group: int = 1,
) -> None:
    """`pages` and `group` are as in hopper_layout.cuh, and need a cache in bf16."""
    out = out.view(len(out) // group, -1, out.shape[2])
    (tokens, heads, rank), shared = out.shape, q_shared.shape[2]
    refuse_if(obstacle(q_latent.dtype, rank, shared))
    require(aligned(q_latent, q_shared, cache), "every head and record must start on 16 bytes")
    table, owners, limits = row_lookup(rows)
    page = 1 if owners is None and pages is None else cache.shape[1]
    require(page & (page - 1) == 0, "the page size must be a power of two")
    shift = page.bit_length() - 1
    head_tiles, packed = -(-heads // HEAD_TILE), cache.dtype == torch.uint8
    if heads <= FEW_HEADS and pages is None:
        kernel, resident = few_heads_program(packed, shared, heads), FEW_HEADS_BLOCKS
    else:
        kernel, resident = program(packed, shared, group), 1
    resident = max(1, resident * multiprocessors(out.device) // head_tiles)
    split = Split(out, resident)
    arguments = Arguments(
        *addresses(q_latent, q_shared, cache, table, owners, limits, pages, out, *split.workspace),
        *q_latent.stride()[:2], *q_shared.stride()[:2], table.stride(0),
        tokens, heads, 0 if owners is None else shift, shift, scale * math.log2(math.e),
    )  # fmt: skip
    kernel.launch(out.device, (head_tiles, split.blocks or resident, 1), arguments)
    split.merge()


dense_mla_decode = attend


@cache
def program(packed: bool, shared: int, group: int) -> CudaProgram:
    parts = (f"mla/hopper_{part}.cuh" for part in ("layout", "gather", "attend"))
    constants = ("PACKED", packed), ("SHARED_KEY", shared), ("KEY_TILE", 64), ("GROUP", group)
    return CudaProgram("attend_latents", (*_SOURCES, *parts), 384, 226 << 10, constants)


@cache
def few_heads_program(packed: bool, shared: int, heads: int) -> CudaProgram:
    constants = dict(PACKED=packed, SHARED_KEY=shared, KEY_TILE=FEW_TILE, HEAD_TILES=-(-heads // 8))
    constants |= dict(BLOCKS=FEW_HEADS_BLOCKS)
    sources = *_SOURCES, "mla/hopper_few_heads.cuh"
    return CudaProgram("attend_few_heads", sources, 128, 16 << 10, tuple(constants.items()))
