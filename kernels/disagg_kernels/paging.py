"""Reading paged pools with plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

_SHORT_PAST = 256  # padding up to this costs less than another group


class Pasts(NamedTuple):
    """The rows that some tokens attend to, padded with a row of their own to one length."""

    tokens: Tensor  # [n]
    rows: Tensor  # [n * longest]
    visible: Tensor  # [n, 1, 1, longest]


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


def group_pasts(page_table: Tensor, positions: Tensor, page_size: int) -> list[Pasts]:
    """Groups tokens whose pasts are within a factor of two. Padding tokens are in no group."""
    members: dict[int, list[int]] = {}
    for token, position in enumerate(positions.tolist()):
        if position >= 0:
            members.setdefault((position // _SHORT_PAST).bit_length(), []).append(token)
    groups = []
    for tokens in (torch.tensor(group, device=positions.device) for group in members.values()):
        last = positions[tokens, None]
        past = torch.arange(int(last.max()) + 1, device=positions.device)
        rows = rows_at(page_table[tokens], past.minimum(last), page_size)
        groups.append(Pasts(tokens, rows.flatten(), (past <= last)[:, None, None]))
    return groups
