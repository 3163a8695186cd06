"""The one declaration of a model's cache. Pools, transfer and the fingerprint all follow it."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

import torch

from disagg.errors import ConfigError


@dataclass(frozen=True)
class CachePart:
    """One kind of thing that a layer keeps, described for the whole model whatever its ranks."""

    name: str
    shape: tuple[int, ...]  # of one entry
    dtype: torch.dtype
    tokens_per_entry: int | None  # None: one entry for each request, rather than pages of them
    split_axis: int | None = None  # the axis of `shape` that ranks divide; None: replicated

    @property
    def paged(self) -> bool:
        return self.tokens_per_entry is not None


@dataclass(frozen=True)
class PartLayout:
    """A part with every layer that declares it. Its unit is a page, or a request's slot."""

    part: CachePart
    layers: tuple[int, ...]
    unit_shape: tuple[int, ...]

    @property
    def unit_bytes(self) -> int:
        """Of one layer."""
        return prod(self.unit_shape) * self.part.dtype.itemsize


class CacheLayout:
    def __init__(self, declared: Iterable[tuple[int, CachePart]], page_size: int) -> None:
        layers: dict[CachePart, list[int]] = {}
        for layer, part in declared:
            layers.setdefault(part, []).append(layer)
        self.page_size = page_size
        self.parts = [
            PartLayout(part, tuple(users), _unit_shape(part, page_size))
            for part, users in layers.items()
        ]
        self.page_bytes = self._bytes(paged=True)
        self.slot_bytes = self._bytes(paged=False)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _bytes(self, paged: bool) -> int:
        return sum(p.unit_bytes * len(p.layers) for p in self.parts if p.part.paged == paged)


def _unit_shape(part: CachePart, page_size: int) -> tuple[int, ...]:
    if part.tokens_per_entry is None:
        return part.shape
    if page_size % part.tokens_per_entry:
        raise ConfigError(
            f"--page-size {page_size} is not a multiple of the {part.tokens_per_entry} tokens "
            f"in each entry of this model's {part.name}"
        )
    return page_size // part.tokens_per_entry, *part.shape
