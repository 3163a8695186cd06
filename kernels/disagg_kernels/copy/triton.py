"""Batched copy in Triton. Each program copies one piece, whose addresses it reads from a table."""

import numpy as np
import torch
import triton
import triton.language as tl

from disagg_kernels.copy import Runs

# Small enough that a few MiB fill the GPU; large enough that the table is cheap to build.
PIECE_BYTES = 64 << 10


def copy_runs(runs: Runs, device: torch.device) -> None:
    pieces = runs.cut(PIECE_BYTES)
    table = torch.empty(len(pieces.sizes), 3, dtype=torch.int64, pin_memory=device.type == "cuda")
    np.stack(pieces, 1, out=table.numpy())
    _copy[(len(table),)](table.to(device, non_blocking=True), BLOCK=1024, num_warps=8)


@triton.jit
def _copy(table, BLOCK: tl.constexpr):
    row = table + 3 * tl.program_id(0)
    source, target, size = tl.load(row), tl.load(row + 1), tl.load(row + 2).to(tl.int32)
    if (source | target | size) % 16 == 0:
        words_in = tl.multiple_of(source.to(tl.pointer_type(tl.int32)), 16)
        words_out = tl.multiple_of(target.to(tl.pointer_type(tl.int32)), 16)
        for first in range(0, size // 16, BLOCK):
            units = first + tl.arange(0, BLOCK)[:, None]
            words, inside = 4 * units + tl.arange(0, 4)[None, :], units < size // 16
            tl.store(words_out + words, tl.load(words_in + words, inside), inside)
    else:
        bytes_in = source.to(tl.pointer_type(tl.int8))
        bytes_out = target.to(tl.pointer_type(tl.int8))
        for first in range(0, size, BLOCK):
            places = first + tl.arange(0, BLOCK)
            tl.store(bytes_out + places, tl.load(bytes_in + places, places < size), places < size)
