"""The tensors behind a cache layout. They share one block of memory, which a peer can map."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from disagg.cache.parts import CacheLayout, CachePart
from disagg_kernels.copy import Runs, copy_runs

ALIGNMENT = 1024  # of each pool; as many bytes before the first are left for the block's name

# Bytes and a device -> a uint8 tensor
Allocate = Callable[[int, torch.device], Tensor]


class PoolMap:
    """Where everything lies in the block. Each part's pool is [layers, pages or states, *unit]."""

    def __init__(self, layout: CacheLayout, pages: int, states: int) -> None:
        self.layout, self.pages, self.states = layout, pages, states
        self.units = [pages if p.part.paged else states for p in layout.parts]
        self.sizes = [
            len(p.layers) * units * p.unit_bytes
            for p, units in zip(layout.parts, self.units, strict=True)
        ]
        padded = (-(-size // ALIGNMENT) * ALIGNMENT for size in self.sizes)
        *self.starts, self.nbytes = accumulate(padded, initial=ALIGNMENT)

    def offsets(self, part: int, units: Sequence[int] | np.ndarray) -> np.ndarray:
        """[layers, units] of these pages or states."""
        described = self.layout.parts[part]
        layers = np.arange(len(described.layers))[:, None]
        places = layers * self.units[part] + np.asarray(units, np.int64)
        return self.starts[part] + places * described.unit_bytes


def private_memory(nbytes: int, device: torch.device) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


class CachePools:
    """Nothing is cleared, here or between requests: a kernel reads no row that its sequence has
    not written, and takes a fresh sequence's state as zero. A per-request pool holds the slots,
    and then the prefix cache's checkpoints."""

    def __init__(
        self,
        layout: CacheLayout,
        pages: int,
        slots: int,
        device: torch.device,
        checkpoints: int = 0,
        allocate: Allocate = private_memory,
    ) -> None:
        self.layout, self.pages, self.slots, self.device = layout, pages, slots, device
        self.checkpoints = checkpoints
        self.map = where = PoolMap(layout, pages, slots + checkpoints)
        self.memory = allocate(where.nbytes, device)
        self.tensors = [
            self.memory[start : start + size].view(p.part.dtype).view(-1, units, *p.unit_shape)
            for p, start, size, units in zip(
                layout.parts, where.starts, where.sizes, where.units, strict=True
            )
        ]
        self._views = {
            (p.part, layer): view
            for p, tensor in zip(layout.parts, self.tensors, strict=True)
            for layer, view in zip(p.layers, tensor, strict=True)
        }

    def of(self, part: CachePart, layer: int) -> Tensor:
        return self._views[part, layer]

    def copy_states(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Every per-request part, from each pair's first state to its second."""
        runs = []
        for number, described in enumerate(self.layout.parts):
            if pairs and not described.part.paged:
                ends = (self.map.offsets(number, end).ravel() for end in zip(*pairs, strict=True))
                runs.append(Runs.equal(next(ends), next(ends), described.unit_bytes))
        if runs:
            copy_runs(Runs.join(runs), self.memory.data_ptr(), self.memory.data_ptr(), self.device)
