"""Launches the kernels of hopper_score.cuh and hopper_select.cuh."""

from functools import cache

import torch
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.cuda_program import CudaProgram, addresses, aligned, refuse_if, struct
from disagg_kernels.indexer import Selection
from disagg_kernels.indexer.slabs import slabs
from disagg_kernels.operation import require
from disagg_kernels.triton_common import multiprocessors

DIM, MOST_HEADS, MOST_KEPT = 128, 128, 4096
PANELS, PANEL_QUERIES, PANEL_HEADS = 4, 4, 32

ScoreArguments = struct(
    pointers="q weights keys key_scales table owners positions ranks",
    int64s="table_stride ranks_stride",
    ints="first end unit_tokens pool_shift page_shift keep",
)
SelectArguments = struct(
    pointers="ranks table owners positions rows counts",
    int64s="table_stride ranks_stride",
    ints="first pool_shift page_shift keep",
)


def obstacle(dtype: torch.dtype, heads: int, head_dim: int, kept: int) -> str | None:
    if dtype != torch.bfloat16 or head_dim != DIM or heads > MOST_HEADS:
        return f"it needs bfloat16 and at most {MOST_HEADS} heads of {DIM}"
    return f"it keeps at most {MOST_KEPT} keys" if kept > MOST_KEPT else None


def index_select(
    q: Tensor,
    head_weights: Tensor,
    cache: Tensor,
    key_scales: Tensor | None,
    sequences: Sequences,
    top_k: int,
    pool: int,
    selection: Selection,
) -> None:
    (_, heads, dim), per_page, keep = q.shape, cache.shape[1], top_k // pool
    refuse_if(obstacle(q.dtype, heads, dim, keep))
    require(aligned(q, cache), "every head and key must start on 16 bytes")
    require((per_page * pool).bit_count() == 1, "the page size must be a power of two")
    weights, table = head_weights.float(), sequences.page_table
    lookup = addresses(table, sequences.owners, sequences.positions)
    sizes = pool.bit_length() - 1, per_page.bit_length() - 1, keep
    score = _scoring(key_scales is not None, heads)
    queries = PANELS // -(-heads // PANEL_HEADS) * PANEL_QUERIES
    for tokens, ranks, runs, shared in slabs(sequences, per_page, pool, keep):
        strides = table.stride(0), ranks.stride(0)
        for run in runs:
            arguments = ScoreArguments(
                *addresses(q, weights, cache, key_scales), *lookup,
                ranks[run.start - tokens.start].data_ptr(), *strides,
                run.start, run.stop, queries if shared else 1, *sizes,
            )  # fmt: skip
            score.launch(q.device, (1, multiprocessors(q.device), 1), arguments)
        arguments = SelectArguments(
            ranks.data_ptr(), *lookup, *addresses(*selection), *strides, tokens.start, *sizes
        )
        few = len(tokens) <= multiprocessors(q.device)
        _selecting(q.device, keep)[few].launch(q.device, (len(tokens), 1, 1), arguments)


@cache
def _scoring(e4m3: bool, heads: int) -> CudaProgram:
    """Keys in bf16 take twice the registers, so a block has one warpgroup less."""
    sources = "hopper_share.cuh", "indexer/hopper_score.cuh"
    threads, shared_bytes = (512, 66 << 10) if e4m3 else (384, 130 << 10)
    constants = ("E4M3_KEYS", e4m3), ("HEADS", heads)
    return CudaProgram("score_keys", sources, threads, shared_bytes, constants)


@cache
def _selecting(device: torch.device, keep: int) -> list[CudaProgram]:
    """For many rows, and for so few that each has a multiprocessor to itself."""
    most, programs = 2048 if keep <= 2048 else MOST_KEPT, []
    for threads, resident, own in ((512, 3, 8), (1024, 1, 16)):
        constants = dict(MOST_KEPT=most, CANDIDATES=3 * most, RESIDENT=resident, OWN=own)
        sources, shared_bytes = ("indexer/hopper_select.cuh",), 28 * most + 512
        programs.append(
            CudaProgram("select_rows", sources, threads, shared_bytes, tuple(constants.items()))
        )
        programs[-1].load(device)
    return programs
