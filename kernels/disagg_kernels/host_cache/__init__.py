"""Host cache (HiSparse): an LRU buffer on the GPU in front of latents in host memory.

A slot has a fixed number of *places*, each for one row. `hot_place` finds one for every selected
row, taking those that have gone unread the longest, and `hot_fetch` fills the new ones. Layers that
share a selection share its places.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.indexer import Selection
from disagg_kernels.operation import Form, operation, require, require_dense, require_shape

OLDEST = 31  # ages stop here; one less than a power of two
MOST_PLACES = 1 << 15


class Directory(NamedTuple):
    """Index of the rows that each request has on the GPU.

    A row is looked for only where its hint says. Two rows may share a hint, and one of them is
    then fetched again.
    """

    tags: Tensor  # [slots, places] int32: the row in each place, or -1
    ages: Tensor  # [slots, places] int8: calls since it was selected
    hints: Tensor  # [slots, n] int16: the place last given to a row of this number modulo n

    @classmethod
    def empty(cls, *leading: int, places: int, hints: int, device: torch.device) -> "Directory":
        return cls(
            torch.full((*leading, places), -1, dtype=torch.int32, device=device),
            torch.full((*leading, places), OLDEST, dtype=torch.int8, device=device),
            torch.zeros(*leading, hints, dtype=torch.int16, device=device),
        )


class Placement(NamedTuple):
    selection: Selection  # the same entries, as slot * places + place
    missing: Tensor  # [T, width] int32: the row that an entry's place has yet to get, or -1


@operation(triton="triton")
def hot_place(
    form: Form, selection: Selection, sequences: Sequences, directory: Directory, totals: Tensor
) -> Placement:
    """Assigns each selected row a place in the GPU buffer, evicting the least recently used.

    Copies of the rows that `sequences` write are dropped first. `totals` [2] int64 counts the
    rows that were found, and those that were not.
    """
    (slots, places), (tokens, width) = directory.tags.shape, selection.rows.shape
    require_shape("rows", selection.rows, len(sequences.owners), width)
    require_dense("counts", selection.counts, tokens)
    require_dense("tags", directory.tags, slots, places)
    require_dense("ages", directory.ages, slots, places)
    require_dense("hints", directory.hints, slots, directory.hints.shape[1])
    needed = max(sequences.lengths) * width
    require(needed <= places <= MOST_PLACES, f"a slot needs {needed} to {MOST_PLACES} places")
    rows, missing = (totals.new_empty(tokens, width, dtype=torch.int32) for _ in range(2))
    placement = Placement(Selection(rows, selection.counts), missing)
    form(selection, sequences, directory, totals, placement)
    return placement


@operation(triton="triton")
def hot_fetch(form: Form, placement: Placement, cache: Tensor, buffer: Tensor) -> None:
    """Copies the missing rows from the host to the GPU buffer.

    From cache [pages, page, width], which the device can reach, to [slots, places, width].
    """
    require_dense("cache", cache, *cache.shape)
    require_dense("buffer", buffer, *buffer.shape[:2], cache.shape[2])
    require(cache.dtype == buffer.dtype, "dtypes must agree")
    form(placement, cache, buffer)
