"""Lists the rows of each token's past end to end, without reading a length on the host."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit(do_not_specialize=["table_stride"])
def _list_rows(
    table_ptr,
    owners_ptr,
    bounds_ptr,
    rows_ptr,
    table_stride,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0)
    first = tl.load(bounds_ptr + token)
    count = tl.load(bounds_ptr + token + 1) - first
    table_ptr += tl.load(owners_ptr + token).to(tl.int64) * table_stride
    for base in range(0, count, BLOCK):
        at = base + tl.arange(0, BLOCK)
        pages = tl.load(table_ptr + at // PAGE, at < count, other=0)
        tl.store(rows_ptr + first + at, pages * PAGE + at % PAGE, at < count)


def ragged_rows(
    page_table: Tensor, owners: Tensor, lengths: Tensor, page_size: int
) -> tuple[Tensor, Tensor]:
    """Token t's rows are rows[bounds[t] : bounds[t + 1]]. The list has room for full tables."""
    bounds = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    rows = bounds.new_empty(len(owners) * page_table.shape[1] * page_size)
    _list_rows[(len(owners),)](
        page_table, owners, bounds, rows, page_table.stride(0), page_size, BLOCK
    )
    return rows, bounds
