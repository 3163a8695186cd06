"""The tensors behind a cache layout."""

import torch
from torch import Tensor

from disagg.cache.parts import CacheLayout, CachePart


class CachePools:
    """Nothing is cleared, here or between requests: a kernel reads no row that its sequence has
    not written, and takes a fresh sequence's state as zero."""

    def __init__(self, layout: CacheLayout, pages: int, slots: int, device: torch.device) -> None:
        self.layout, self.pages, self.slots, self.device = layout, pages, slots, device
        # One [layers, pages or slots, *unit] tensor for each of layout.parts.
        self.tensors = [
            torch.empty(
                (len(p.layers), pages if p.part.paged else slots, *p.unit_shape),
                dtype=p.part.dtype,
                device=device,
            )
            for p in layout.parts
        ]
        self._views = {
            (p.part, layer): view
            for p, tensor in zip(layout.parts, self.tensors, strict=True)
            for layer, view in zip(p.layers, tensor, strict=True)
        }

    def of(self, part: CachePart, layer: int) -> Tensor:
        return self._views[part, layer]
