"""Launches the absorbed-MLA kernels, for dense and for sparse attention."""

import math
from functools import cache

import torch
from torch import Tensor

from disagg_kernels.attention.triton_split import MOST_TOKENS, Split, row_lookup
from disagg_kernels.batch import Sequences
from disagg_kernels.cuda_program import CudaProgram, addresses, aligned, refuse_if, struct
from disagg_kernels.indexer import Selection
from disagg_kernels.operation import require
from disagg_kernels.triton_common import multiprocessors

RANK, HEAD_TILE = 512, 64
FEW_HEADS = 16  # of a block of hopper_few_heads.cuh
FEW_TILES = 8  # of so many heads, in all: such a step is bound by latency, where that kernel wins
FEW_TOKENS = 16  # which are cut into so many pieces that merging them is bound by latency
_SOURCES = "hopper_share.cuh", "mla/hopper_arguments.cuh"

Arguments = struct(
    pointers="q_latent q_shared cache table owners limits pages out parts lse pieces",
    int64s="q_stride q_head_stride shared_stride shared_head_stride table_stride",
    ints="tokens heads page_shift moved_shift",
    floats="scale",
)
MergeArguments = struct(pointers="parts lse pieces out", ints="heads abreast")
_MERGE = CudaProgram("merge_latents", ("mla/hopper_merge.cuh",), 128, 0)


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
    selected = owners is None and pages is None  # the table lists the cache's own rows
    page = 1 if selected else cache.shape[1]
    require(page & (page - 1) == 0, "the page size must be a power of two")
    shift = page.bit_length() - 1
    head_tiles, packed = -(-heads // FEW_HEADS), cache.dtype == torch.uint8
    resident = multiprocessors(out.device)
    # A long chunk of bf16 is bound by the L2 cache, so its padded heads cost nothing.
    few_heads = heads <= FEW_HEADS and (packed or tokens <= MOST_TOKENS.value)
    if selected and group == 1 and (few_heads or tokens * head_tiles <= FEW_TILES):
        kernel = _few_heads_program(packed, shared, min(heads, FEW_HEADS))
        if tokens * head_tiles > 4:  # two blocks fit, but leave more pieces to merge
            resident *= 2
    else:
        kernel, head_tiles = program(packed, shared, group), -(-heads // HEAD_TILE)
    resident = max(1, resident // head_tiles)
    split = Split(out, resident)
    arguments = Arguments(
        *addresses(q_latent, q_shared, cache, table, owners, limits, pages, out, *split.workspace),
        *q_latent.stride()[:2], *q_shared.stride()[:2], table.stride(0),
        tokens, heads, 0 if owners is None else shift, shift, scale * math.log2(math.e),
    )  # fmt: skip
    kernel.launch(out.device, (head_tiles, split.blocks or resident, 1), arguments)
    if split.blocks and tokens <= FEW_TOKENS:
        _merge(split, out)
    else:
        split.merge()


def _merge(split: Split, out: Tensor) -> None:
    tokens, heads, _ = out.shape
    abreast = min(8, 1 << (split.blocks // tokens // 8).bit_length())  # a lane takes 8 pieces
    threads = heads * RANK // 8 * abreast
    arguments = MergeArguments(*addresses(*split.workspace, out), heads, abreast)
    _MERGE.launch(out.device, (-(-threads // _MERGE.threads), tokens, 1), arguments)


dense_mla_decode = attend


@cache
def program(packed: bool, shared: int, group: int) -> CudaProgram:
    parts = (f"mla/hopper_{part}.cuh" for part in ("layout", "gather", "attend"))
    constants = ("PACKED", packed), ("SHARED_KEY", shared), ("KEY_TILE", 64), ("GROUP", group)
    return CudaProgram("attend_latents", (*_SOURCES, *parts), 384, 226 << 10, constants)


@cache
def _few_heads_program(packed: bool, shared: int, heads: int) -> CudaProgram:
    constants = dict(PACKED=packed, SHARED_KEY=shared, KEY_TILE=32, HEAD_TILES=-(-heads // 8))
    sources = *_SOURCES, "mla/hopper_few_heads.cuh"
    return CudaProgram("attend_few_heads", sources, 128, 16 << 10, tuple(constants.items()))
