"""The declaration of a model's KV cache. Allocation, transfer and the fingerprint follow it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import prod

import torch

from disagg.common.errors import ConfigError


@dataclass(frozen=True)
class CachePart:
    """One tensor that a layer caches, described for the whole model whatever its ranks."""

    name: str
    shape: tuple[int, ...]  # of one entry
    dtype: torch.dtype
    tokens_per_entry: int | None  # None: one entry for each request, rather than pages of them
    split_axis: int | None = None  # the axis of `shape` that ranks divide; None: replicated
    # Its layer can save a snapshot of it this many tokens into a chunk, or more. None: only the
    # runner can, at a chunk's end.
    saved_from: int | None = None
    # Unless 0, it lives in host memory, and a query reads at most this many of its entries.
    selected: int = 0

    @property
    def paged(self) -> bool:
        return self.tokens_per_entry is not None

    def heads_of(self, shard: int, shards: int) -> range:
        """A tensor-parallel rank's run of the split axis. With more ranks than heads, neighbours
        hold copies of one; a replicated part counts as a single head."""
        heads = 1 if self.split_axis is None else self.shape[self.split_axis]
        if heads % shards and shards % heads:
            raise ConfigError(
                f"--tensor-parallel {shards} does not divide the {heads} heads of this model's "
                f"{self.name}"
            )
        first = shard * heads // shards
        return range(first, first + max(heads // shards, 1))

    def copies(self, shards: int) -> int:
        """How many tensor-parallel ranks hold each head."""
        return max(shards // (1 if self.split_axis is None else self.shape[self.split_axis]), 1)

    def shape_on_each(self, shards: int) -> tuple[int, ...]:
        """The shape of one rank's entry."""
        shape = list(self.shape)
        if self.split_axis is not None:
            shape[self.split_axis] = len(self.heads_of(0, shards))
        return tuple(shape)


@dataclass(frozen=True)
class PartLayout:
    """A part with every layer that declares it. Its unit is a page, or a request's slot."""

    part: CachePart
    layers: tuple[int, ...]
    unit_shape: tuple[int, ...]  # on one rank

    @property
    def unit_bytes(self) -> int:
        """The bytes of one page or slot in one layer."""
        return prod(self.unit_shape) * self.part.dtype.itemsize


class CacheLayout:
    """The parts of a model's KV cache on one of `ranks` tensor-parallel ranks, in a pipeline stage
    that has these `layers`. `declared` is the whole model's."""

    def __init__(
        self,
        declared: Iterable[tuple[int, CachePart]],
        page_size: int,
        ranks: int = 1,
        layers: range | None = None,
    ) -> None:
        self.declared, self.page_size, self.ranks = list(declared), page_size, ranks
        self.layers = layers or range(max(layer for layer, _ in self.declared) + 1)
        self._others: dict[tuple[int, range], CacheLayout] = {}
        users: dict[CachePart, list[int]] = {}
        for layer, part in self.declared:
            if layer in self.layers:
                users.setdefault(part, []).append(layer)
        self.parts = [
            PartLayout(part, tuple(own), _unit_shape(part, page_size, ranks))
            for part, own in users.items()
        ]
        self.page_bytes = self._bytes(paged=True)
        self.slot_bytes = self._bytes(paged=False)
        self.on_host = next((p for p in self.parts if p.part.selected), None)

    def on_another(self, ranks: int, layers: range) -> "CacheLayout":
        """The layout of a rank of another worker or stage."""
        if (key := (ranks, layers)) not in self._others:
            self._others[key] = CacheLayout(self.declared, self.page_size, ranks, layers)
        return self._others[key]

    @cached_property
    def whole(self) -> "CacheLayout":
        """The layout of the whole model on one rank."""
        return CacheLayout(self.declared, self.page_size)

    @property
    def host_page_bytes(self) -> int:
        """The part of `page_bytes` that is in host memory."""
        return self.on_host.unit_bytes * len(self.on_host.layers) if self.on_host else 0

    @property
    def saved_from(self) -> int | None:
        """The fewest tokens into a chunk at which every layer can save a snapshot, if all can."""
        limits = [p.part.saved_from for p in self.parts if not p.part.paged]
        return None if None in limits else max(filter(None, limits), default=1)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _bytes(self, paged: bool) -> int:
        return sum(p.unit_bytes * len(p.layers) for p in self.parts if p.part.paged == paged)


def _unit_shape(part: CachePart, page_size: int, ranks: int) -> tuple[int, ...]:
    shape = part.shape_on_each(ranks)
    if part.tokens_per_entry is None:
        return shape
    if page_size % part.tokens_per_entry:
        raise ConfigError(
            f"--page-size {page_size} is not a multiple of the {part.tokens_per_entry} tokens "
            f"in each entry of this model's {part.name}"
        )
    return page_size // part.tokens_per_entry, *shape
