"""The KV cache's tensors, in one block of memory that a peer can map. A host cache has its own."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from disagg.kv_cache.host import DeviceBuffer, reachable_memory
from disagg.kv_cache.parts import CacheLayout, CachePart, PartLayout
from disagg.kv_cache.uncommitted import UncommittedTokens
from disagg_kernels.copy import Runs, copy_runs

ALIGNMENT = 1024  # of each pool; as many bytes before the first are left for the block's name

# Bytes and a device -> a uint8 tensor
Allocate = Callable[[int, torch.device], Tensor]


class PoolMap:
    """Byte offsets in that block. Each part's pool is [layers, pages or states, *unit]. A pool that
    lies `apart` takes no room in it, but its start too counts from the block's."""

    def __init__(
        self, layout: CacheLayout, pages: int, states: int, apart: PartLayout | None = None
    ) -> None:
        self.layout, self.pages, self.states, self._apart = layout, pages, states, apart
        self.units = [pages if p.part.paged else states for p in layout.parts]
        self.sizes = [
            len(p.layers) * units * p.unit_bytes
            for p, units in zip(layout.parts, self.units, strict=True)
        ]
        inside = (size * (p is not apart) for p, size in zip(layout.parts, self.sizes, strict=True))
        padded = (-(-size // ALIGNMENT) * ALIGNMENT for size in inside)
        *self.starts, self.nbytes = accumulate(padded, initial=ALIGNMENT)

    @property
    def host_range(self) -> range:
        """The bytes of the pool that lies apart, if there is one."""
        if not self._apart:
            return range(0)
        number = self.layout.parts.index(self._apart)
        return range(self.starts[number], self.starts[number] + self.sizes[number])

    def offsets(self, part: int, units: Sequence[int] | np.ndarray) -> np.ndarray:
        """The byte offsets [layers, units] of these pages or states."""
        described = self.layout.parts[part]
        layers = np.arange(len(described.layers))[:, None]
        places = layers * self.units[part] + np.asarray(units, np.int64)
        return self.starts[part] + places * described.unit_bytes

    def segments(self, paged: bool) -> tuple[np.ndarray, np.ndarray]:
        """For each layer of each part of a page, or of a state: unit 0's offset, and its bytes."""
        found = [
            (start, p.unit_bytes)
            for number, p in enumerate(self.layout.parts)
            if p.part.paged == paged
            for start in self.offsets(number, [0]).ravel()
        ]
        starts, sizes = np.array(found, np.int64).reshape(-1, 2).T
        return starts, sizes


def private_memory(nbytes: int, device: torch.device) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


class CachePools:
    """The cache pool of each part. A pool of recurrent state has the slots, then the snapshots.
    Nothing is ever cleared: a kernel reads no row that its sequence has not written, and takes a
    fresh sequence's state as zero. A decoding request has `queries` tokens a step."""

    def __init__(
        self,
        layout: CacheLayout,
        pages: int,
        slots: int,
        device: torch.device,
        snapshots: int = 0,
        allocate: Allocate = private_memory,
        queries: int = 1,
    ) -> None:
        self.layout, self.pages, self.slots, self.device = layout, pages, slots, device
        self.snapshots = snapshots
        self.map = where = PoolMap(layout, pages, slots + snapshots, layout.on_host)
        self.memory = allocate(where.nbytes, device)
        self.device_buffer = (
            DeviceBuffer(layout.on_host, slots, queries, device) if layout.on_host else None
        )
        self.uncommitted = None
        if queries > 1 and layout.whole.slot_bytes:
            self.uncommitted = UncommittedTokens(layout, slots, queries, device)
        self.tensors = []
        for number, p in enumerate(layout.parts):
            if p is layout.on_host:
                pool = reachable_memory(where.sizes[number], device)
                where.starts[number] = pool.data_ptr() - self.memory.data_ptr()
            else:
                pool = self.memory[where.starts[number] :][: where.sizes[number]]
            self.tensors.append(
                pool.view(p.part.dtype).view(-1, where.units[number], *p.unit_shape)
            )
        self._views = {
            (p.part, layer): view
            for p, tensor in zip(layout.parts, self.tensors, strict=True)
            for layer, view in zip(p.layers, tensor, strict=True)
        }
        self._state_segments = where.segments(paged=False)

    def of(self, part: CachePart, layer: int) -> Tensor:
        return self._views[part, layer]

    def commit(self, slot: int, computed: int) -> None:
        """Makes a decoding slot's recurrent state that of all its `computed` tokens."""
        if self.uncommitted:
            self.uncommitted.commit(self._views, slot, computed)

    def copy_states(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copies the recurrent state of each pair's first slot or snapshot to its second."""
        firsts, sizes = self._state_segments
        if pairs and len(sizes):
            sources, targets = (firsts + np.array(pairs).T[..., None] * sizes).reshape(2, -1)
            runs, base = Runs(sources, targets, np.tile(sizes, len(pairs))), self.memory.data_ptr()
            copy_runs(runs, base, base, self.device)
