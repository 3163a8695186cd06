"""Reading paged pools with plain PyTorch."""

import torch
from torch import Tensor


def read_range(cache: Tensor, pages: Tensor, start: int, end: int) -> Tensor:
    """Entries [start, end) of the sequence that owns `pages`, from a [pages, entries, ...] pool."""
    per_page = cache.shape[1]
    covering = cache.index_select(0, pages[start // per_page : -(-end // per_page)])
    return covering.flatten(0, 1)[start % per_page :][: end - start]


def rows_at(page_table: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """Physical rows of [T, n] positions under [T, pages] tables; -1 stays -1."""
    valid = positions.clamp_min(0).long()
    rows = page_table.gather(1, valid // page_size) * page_size + valid % page_size
    return torch.where(positions >= 0, rows, -1)
