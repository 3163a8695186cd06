"""What one request's hand-over moves, as runs of bytes between two pools.

Both ends derive it from the cache layout alone, so no part needs code of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from disagg.cache.parts import CacheLayout
from disagg.cache.pools import PoolMap
from disagg.transfer.errors import TransferError
from disagg.v1.worker_pb2 import Manifest, ManifestPart, Pool
from disagg_kernels.copy import Runs

_MOST_BYTES = 1 << 48  # of a pool


class Holding(NamedTuple):
    """A request's cache at one end."""

    pages: Sequence[int]  # those that move
    slot: int
    skipped_pages: int  # before those: the receiver has them


def manifest_of(layout: CacheLayout, holding: Holding, pool: Pool, cached_tokens: int) -> Manifest:
    return Manifest(
        parts=_parts(layout, holding),
        pages=holding.pages,
        slot=holding.slot,
        pool=pool,
        cached_tokens=cached_tokens,
    )


class Cargo:
    """The receiver's list of what it has yet to copy. Where a row is written follows from the
    receiver's own holding; the manifest only says where it is read."""

    def __init__(self, ours: PoolMap, holding: Holding, manifest: Manifest) -> None:
        layout, pool = ours.layout, manifest.pool
        self.source = PoolMap(layout, pool.pages, pool.states)
        if (
            list(manifest.parts) != _parts(layout, holding)
            or len(manifest.pages) != len(holding.pages)
            or max(manifest.pages, default=0) >= pool.pages
            or manifest.slot >= pool.states
            or self.source.nbytes > _MOST_BYTES
        ):
            raise TransferError("corrupt", "the manifest does not list this request's cache")
        self._layout, self._skipped = layout, holding.skipped_pages
        pages = np.array(manifest.pages), np.array(holding.pages)
        self._ends = []  # for each part, [layers, units] offsets here and there
        for number, described in enumerate(layout.parts):
            theirs, own = pages if described.part.paged else ([manifest.slot], [holding.slot])
            self._ends.append((self.source.offsets(number, theirs), ours.offsets(number, own)))
        self._left = [np.ones(sources.shape, bool) for sources, _ in self._ends]

    def take(self, pages: int, layers: float) -> Runs:
        """What is left of the prompt's first `pages` pages, and of the model's first `layers`."""
        runs = []
        for described, ends, left in zip(self._layout.parts, self._ends, self._left, strict=True):
            ready = np.zeros_like(left)
            ready[np.array(described.layers) < layers] = True
            if described.part.paged:
                ready[:, : max(pages - self._skipped, 0)] = True
            ready &= left
            left &= ~ready
            sources, targets = (offsets[ready] for offsets in ends)
            runs.append(Runs.equal(sources, targets, described.unit_bytes))
        return Runs.join(runs)


def _parts(layout: CacheLayout, holding: Holding) -> list[ManifestPart]:
    return [
        ManifestPart(
            name=p.part.name,
            rows=len(p.layers) * (len(holding.pages) if p.part.paged else 1),
            row_bytes=p.unit_bytes,
        )
        for p in layout.parts
    ]
