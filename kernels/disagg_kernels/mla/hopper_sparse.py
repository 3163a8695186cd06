"""Sparse MLA on Hopper. A long chunk reads each row of its context many times, so that repays two
preparations: dequantizing an fp8 context once, and letting tokens of few heads share tiles."""

from functools import cache

import torch
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.cuda_program import CudaProgram, addresses, struct
from disagg_kernels.indexer import Selection
from disagg_kernels.mla import hopper
from disagg_kernels.mla.triton_unpack import unpack_sequence

LEAST_TOKENS = 512  # of a chunk
MOST_CONTEXT = 224 << 10  # the union has a byte of shared memory for each position
# Unrelated selections repay their union until the context is this many times their sum.
SPARSEST_UNION = 4

UnionArguments = struct(
    pointers="rows counts numbers entries lengths",
    int64s="rows_stride entries_stride",
    ints="positions page_shift",
)
obstacle = hopper.obstacle


def sparse_mla(
    q_latent: Tensor,
    q_shared: Tensor,
    cache: Tensor,
    selection: Selection,
    scale: float,
    out: Tensor,
    prefill: Sequences | None,
) -> None:
    heads, packed, done = q_latent.shape[1], cache.dtype == torch.uint8, 0
    most = hopper.HEAD_TILE // heads if heads in (8, 16, 32) else 1

    def part(t: slice) -> tuple[Tensor, Tensor, Tensor, Selection, float, Tensor]:
        rows = Selection(selection.rows[t], selection.counts[t])
        return q_latent[t], q_shared[t], cache, rows, scale, out[t]

    if prefill and (packed or most > 1):
        _load(out.device, q_shared.shape[2], most)
        for n, tokens in prefill.spans():
            length, context = prefill.lengths[n], prefill.cached[n] + prefill.lengths[n]
            group = most if context <= SPARSEST_UNION * most * selection.rows.shape[1] else 1
            if length < LEAST_TOKENS or context > MOST_CONTEXT or (group == 1 and not packed):
                continue
            first = prefill.tokens.start + tokens.start
            if first > done:
                hopper.attend(*part(slice(done, first)))
            done = first + length - length % group
            pages = prefill.page_table[n, : -(-context // cache.shape[1])]
            _attend_chunk(*part(slice(first, done)), pages, context, group)
    if not done and len(out):  # without five slices, as the host bounds a short step
        hopper.attend(q_latent, q_shared, cache, selection, scale, out)
    elif done < len(out):
        hopper.attend(*part(slice(done, None)))


def _attend_chunk(
    q_latent: Tensor,
    q_shared: Tensor,
    cache: Tensor,
    selection: Selection,
    scale: float,
    out: Tensor,
    pages: Tensor,
    context: int,
    group: int,
) -> None:
    """The workspaces are as large as they can ever be, so that the warm-up measures them."""
    (_, _, rank), page = q_latent.shape, cache.shape[1]
    numbers = pages.new_empty(len(cache))
    numbers[pages] = torch.arange(len(pages), dtype=pages.dtype, device=pages.device)
    moves: Tensor | None = numbers
    if group > 1:
        selection, moves = _united(selection, numbers, context, page, group), pages
    if cache.dtype == torch.uint8:
        plain = out.new_empty(MOST_CONTEXT, rank + q_shared.shape[2])
        unpack_sequence(cache, rank, pages, context, plain)
        cache, moves = plain.view(-1, page, plain.shape[1]), None if group > 1 else moves
    hopper.attend(q_latent, q_shared, cache, selection, scale, out, moves, group)


def _united(
    selection: Selection, numbers: Tensor, context: int, page: int, group: int
) -> Selection:
    rows, groups = selection.rows, len(selection.rows) // group
    united = Selection(rows.new_empty(groups, group * rows.shape[1]), rows.new_empty(groups))
    arguments = UnionArguments(
        *addresses(*selection, numbers, *united), rows.stride(0), united.rows.stride(0),
        context, page.bit_length() - 1,
    )  # fmt: skip
    _uniting(group).launch(rows.device, (groups, 1, 1), arguments)
    return united


@cache
def _load(device: torch.device, shared: int, most: int) -> None:
    """Compiles both forms, since the context's length chooses between them."""
    for group in {1, most}:
        hopper.program(False, shared, group).load(device)
    if most > 1:
        _uniting(most).load(device)


@cache
def _uniting(group: int) -> CudaProgram:
    sources, constants = ("mla/hopper_union.cuh",), (("GROUP", group),)
    return CudaProgram("unite_rows", sources, 1024, MOST_CONTEXT + 128, constants)
