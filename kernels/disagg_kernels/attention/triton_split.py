"""Split-KV decoding: balances key tiles over blocks, and merges each token's partial results.

All tiles stand in one line and each block takes a run of them, so a long context is cut into pieces
and short ones share a block. Only the device knows the lengths. Block b leaves its piece of token t
in slot b + t, which no other piece has. A token that is not cut goes straight to the output.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.attention.triton_softmax import FLOOR
from disagg_kernels.batch import Sequences
from disagg_kernels.indexer import Selection
from disagg_kernels.triton_common import cdiv, next_power_of_2
from disagg_kernels.triton_pdl import pdl_wait, with_pdl

MOST_TOKENS = tl.constexpr(512)  # more than this fill the GPU without being cut


@triton.jit
def share_of(limits_ptr, tokens, block, blocks, EXTRA: tl.constexpr, TILE: tl.constexpr):
    """This block's tokens [first, end), where the first starts in the line, and a run's length.
    A token has limit + EXTRA keys, and at least one tile."""
    lanes = tl.arange(0, MOST_TOKENS)
    real = lanes < tokens
    keys = tl.load(limits_ptr + lanes, real, other=0) + EXTRA
    tiles = tl.where(real, tl.maximum(tl.cdiv(keys, TILE), 1), 0)
    ends, size = tl.cumsum(tiles, 0), tl.cdiv(tl.sum(tiles), blocks)
    before, begun = real & (ends <= block * size), real & (ends - tiles < (block + 1) * size)
    return tl.sum(before.to(tl.int32)), tl.sum(begun.to(tl.int32)), tl.sum(tiles * before), size


@with_pdl
@triton.jit
def _merge(
    parts_ptr, lse_ptr, pieces_ptr, out_ptr,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    pdl_wait()
    token = tl.program_id(2)
    first, pieces = tl.load(pieces_ptr + 2 * token), tl.load(pieces_ptr + 2 * token + 1)
    if pieces == 1:
        return
    lanes = tl.program_id(0) * BLOCK_D + tl.arange(0, BLOCK_D)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    peak = tl.full((BLOCK_H,), FLOOR, tl.float32)
    mass = tl.zeros((BLOCK_H,), tl.float32)
    total = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    for base in range(0, pieces, BLOCK_P):
        numbers = base + tl.arange(0, BLOCK_P)[None, :]
        places = (first + numbers) * HEADS + heads[:, None]
        valid = (numbers < pieces) & (heads[:, None] < HEADS)
        lse = tl.load(lse_ptr + places, valid, other=float("-inf"))
        part_ptrs = parts_ptr + places[:, :, None] * DIM + lanes
        parts = tl.load(part_ptrs, valid[:, :, None] & (lanes < DIM), other=0.0)
        new_peak = tl.maximum(peak, tl.max(lse, 1))
        weights, shrink = tl.exp2(lse - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * shrink[:, None] + tl.sum(parts * weights[:, :, None], 1)
        peak, mass = new_peak, mass * shrink + tl.sum(weights, 1)
    real = (heads < HEADS)[:, None]
    out_ptrs = out_ptr + (token * HEADS + heads)[:, None] * DIM + lanes
    tl.store(out_ptrs, total / tl.where(real, mass[:, None], 1.0), real & (lanes < DIM))


class Split:
    """Workspace and merge step of split-KV decoding.

    For out [T, H, d] and `resident` blocks that run at once. With too many tokens to cut,
    `blocks` is 0 and there is no workspace.
    """

    def __init__(self, out: Tensor, resident: int) -> None:
        tokens, heads, dim = out.shape
        self._out, self.blocks = out, 0
        # Normalised outputs, their log-sum-exp in base 2, and each token's first slot and count.
        self.workspace: tuple[Tensor | None, ...] = (None, None, None)
        if tokens <= MOST_TOKENS.value:
            # Where one number divides the other, tokens of one length are cut least.
            near = range(resident, resident - resident // 10 - 1, -1)
            self.blocks = next((n for n in near if max(n, tokens) % min(n, tokens) == 0), resident)
            self.workspace = (
                out.new_empty(self.blocks + tokens, heads, dim),
                out.new_empty(self.blocks + tokens, heads, dtype=torch.float32),
                out.new_empty(tokens, 2, dtype=torch.int32),
            )

    def merge(self) -> None:
        if self.blocks:
            tokens, heads, dim = self._out.shape
            block_h, pieces, block_d, warps = 1, 32, 64, 1  # few tokens, in many pieces
            if tokens > 8:
                block_h, pieces, block_d, warps = 8, 4, next_power_of_2(dim), 8
            _merge[(cdiv(dim, block_d), cdiv(heads, block_h), tokens)](
                *self.workspace, self._out, heads, dim, block_h, pieces, block_d, num_warps=warps
            )


def row_lookup(rows: Sequences | Selection) -> tuple[Tensor, Tensor | None, Tensor]:
    """A page table, owners and positions; or each token's rows, no owners, and their count."""
    if isinstance(rows, Selection):
        return rows.rows, None, rows.counts
    return rows.page_table, rows.owners, rows.positions
