"""All-gather of replicated KV pages after a KV transfer, in which each rank pulled only a share."""

from collections.abc import Sequence

import numpy as np
import torch

from disagg.distributed.tensor_parallel import Ranks
from disagg.kv_cache.pools import CachePools
from disagg_kernels.copy import Runs, copy_runs

BUFFER_BYTES = 256 << 20


def share_of(rank: int, ranks: int) -> slice:
    """A rank's share of the transferred pages. The recurrent state counts as the first."""
    return slice(rank, None, ranks)


def gather_pages(cache: CachePools, ranks: Ranks, pages: Sequence[int], slot: int) -> None:
    """Broadcasts each rank's share to the others. All call it between the same two steps."""
    base, step = cache.memory.data_ptr(), max(1, BUFFER_BYTES // max(cache.layout.page_bytes, 1))
    for owner in range(ranks.size):
        own_pages, own_slot = (units[share_of(owner, ranks.size)] for units in (pages, [slot]))
        for first in range(0, max(len(own_pages), len(own_slot)), step):
            runs = _replicated(cache, own_pages[first : first + step], own_slot[first:])
            if not (size := int(runs.sizes.sum())):
                continue
            buffer = torch.empty(size, dtype=torch.uint8, device=cache.device)
            if owner == ranks.rank:
                copy_runs(runs, base, buffer.data_ptr(), cache.device)
            ranks.broadcast(buffer, owner)
            if owner != ranks.rank:
                copy_runs(runs.reversed(), buffer.data_ptr(), base, cache.device)


def _replicated(cache: CachePools, pages: Sequence[int], slots: Sequence[int]) -> Runs:
    """The copies that pack these pages' and slots' replicated parts into a buffer."""
    offsets, sizes = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for number, described in enumerate(cache.layout.parts):
        if described.part.split_axis is None:
            offsets.append(
                cache.map.offsets(number, pages if described.part.paged else slots).ravel()
            )
            sizes.append(np.full_like(offsets[-1], described.unit_bytes))
    return Runs.packed(np.concatenate(offsets), np.concatenate(sizes))
