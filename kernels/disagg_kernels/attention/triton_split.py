"""Deals the key tiles of a few tokens evenly among blocks, and merges each token's pieces.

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

MOST_TOKENS = tl.constexpr(512)  # more than this fill the GPU without being cut
RUN = tl.constexpr(64)  # channels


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


@triton.jit
def _merge(
    parts_ptr, lse_ptr, pieces_ptr, out_ptr,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    """BLOCK_R runs of one token's channels, BLOCK_P pieces at a time."""
    token = tl.program_id(1)
    first, pieces = tl.load(pieces_ptr + 2 * token), tl.load(pieces_ptr + 2 * token + 1)
    if pieces == 1:
        return
    RUNS: tl.constexpr = (DIM + RUN - 1) // RUN
    runs = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[None, :, None]
    heads, lanes = runs // RUNS, runs % RUNS * RUN + tl.arange(0, RUN)[None, None, :]
    peak = tl.full((1, BLOCK_R, 1), FLOOR, tl.float32)
    mass = tl.zeros((1, BLOCK_R, 1), tl.float32)
    total = tl.zeros((1, BLOCK_R, RUN), tl.float32)
    for base in range(0, pieces, BLOCK_P):
        numbers = base + tl.arange(0, BLOCK_P)[:, None, None]
        places, valid = (first + numbers) * HEADS + heads, (numbers < pieces) & (heads < HEADS)
        parts = tl.load(parts_ptr + places * DIM + lanes, valid & (lanes < DIM), other=0.0)
        lse = tl.load(lse_ptr + places, valid, other=float("-inf"))
        new_peak = tl.maximum(peak, tl.max(lse, 0, keep_dims=True))
        weights, shrink = tl.exp2(lse - new_peak), tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(parts * weights, 0, keep_dims=True)
        peak, mass = new_peak, mass * shrink + tl.sum(weights, 0, keep_dims=True)
    merged = total * (1.0 / tl.where(heads < HEADS, mass, 1.0))
    tl.store(
        out_ptr + (token * HEADS + heads) * DIM + lanes, merged, (heads < HEADS) & (lanes < DIM)
    )


class Split:
    """For out [T, H, d] and `resident` blocks that run at once. With too many tokens to cut,
    `blocks` is 0 and there is no workspace."""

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
            pieces, runs, warps = (32, 1, 1) if tokens <= 8 else (8, 16, 4)
            grid = triton.cdiv(heads * triton.cdiv(dim, RUN.value), runs), tokens
            _merge[grid](*self.workspace, self._out, heads, dim, pieces, runs, num_warps=warps)


def row_lookup(rows: Sequences | Selection) -> tuple[Tensor, Tensor | None, Tensor]:
    """A page table, owners and positions; or each token's rows, no owners, and their count."""
    if isinstance(rows, Selection):
        return rows.rows, None, rows.counts
    return rows.page_table, rows.owners, rows.positions
