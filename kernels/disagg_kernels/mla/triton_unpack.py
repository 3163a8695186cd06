"""Copies one sequence's latents out of an fp8 KV cache, as bf16."""

import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels import packing
from disagg_kernels.triton_common import cdiv

TILE, BLOCK_ROWS = tl.constexpr(packing.TILE), 8


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["pages_ptr"])
def _unpack(
    values_ptr, scales_ptr, shared_ptr, pages_ptr, out_ptr, count, RECORD: tl.constexpr,
    PAGE: tl.constexpr, RANK: tl.constexpr, SHARED: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    positions = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    live = positions < count
    rows = tl.load(pages_ptr + positions // PAGE, live).to(tl.int64) * PAGE + positions % PAGE
    out_ptrs, lanes = out_ptr + positions * (RANK + SHARED), tl.arange(0, TILE)[None, :]
    for tile in tl.static_range(RANK // TILE):
        values = tl.load(values_ptr + rows * RECORD + tile * TILE + lanes, live).to(tl.float32)
        scales = tl.load(scales_ptr + rows * (RECORD // 4) + tile, live)
        tl.store(out_ptrs + tile * TILE + lanes, values * scales, live)
    if SHARED > 0:
        channels = tl.arange(0, SHARED)[None, :]
        shared = tl.load(shared_ptr + rows * (RECORD // 2) + channels, live)
        tl.store(out_ptrs + RANK + channels, shared, live)


def unpack_sequence(cache: Tensor, rank: int, pages: Tensor, count: int, out: Tensor) -> None:
    """Fills the first `count` rows of out [positions, rank + r] from these pages."""
    values, scales, shared = packing.record_fields(cache, rank)
    _unpack[(cdiv(count, BLOCK_ROWS),)](
        values, scales, shared, pages, out, count, cache.shape[2], cache.shape[1], rank,
        shared.shape[2], BLOCK_ROWS,
    )  # fmt: skip
