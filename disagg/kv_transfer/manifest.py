"""The manifest of a KV transfer, and the byte ranges that it copies between two ranks.

Both ends derive it from the cache layout alone, so no part needs code of its own.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from disagg.common.errors import ConfigError
from disagg.distributed.page_gather import share_of
from disagg.kv_cache.parts import CacheLayout, PartLayout
from disagg.kv_cache.pools import PoolMap
from disagg.kv_transfer.errors import TransferError
from disagg.v1.worker_pb2 import Manifest, ManifestPart, Pool
from disagg_kernels.copy import Runs

_MOST_BYTES = 1 << 48  # of a pool
_NO_PAGE = 1 << 62  # past them all: state is ready only with its layer


class CacheLocation(NamedTuple):
    """A request's pages and slot on one worker. They are the same on every rank."""

    pages: Sequence[int]  # those that move
    slot: int
    skipped_pages: int  # before those: the receiver has them


def manifest_of(
    layout: CacheLayout, location: CacheLocation, pools: Sequence[Pool], cached_tokens: int
) -> Manifest:
    return Manifest(
        parts=_parts(layout, location),
        pages=location.pages,
        slot=location.slot,
        pools=pools,
        cached_tokens=cached_tokens,
    )


class _Within(NamedTuple):
    """What moves of each row of a part: `repeats` runs, at equal steps from the first."""

    source: int
    target: int
    size: int
    repeats: int = 1
    source_step: int = 0
    target_step: int = 0


class PendingCopies:
    """What this rank has yet to copy from one of the sender's. The manifest says where a row is
    read; where it is written follows from the receiver's own location.

    `rows` has a column for each layer of each page or state: its layer, its page of the prompt, and
    a _Within that counts from the start of the pools. It is built while the prompt is computed, so
    that little is left to do afterwards.
    """

    def __init__(self, pool: Pool, nbytes: int, rows: np.ndarray) -> None:
        self.pool, self.pool_bytes, self._rows = pool, nbytes, rows
        self._left = np.ones(rows.shape[1], bool)

    def take(self, pages: int, layers: float) -> Runs:
        """Removes and returns the copies of the first `pages` pages and `layers` layers."""
        ready = ((self._rows[0] < layers) | (self._rows[1] < pages)) & self._left
        self._left ^= ready
        taken = self._rows[2:].compress(ready, axis=1)
        sources, targets, sizes, repeats, source_steps, target_steps = taken
        if repeats.max(initial=1) == 1:
            return Runs(sources, targets, sizes)
        row = np.repeat(np.arange(len(repeats)), repeats)
        nth = np.arange(len(row)) - (repeats.cumsum() - repeats)[row]
        starts = sources[row] + nth * source_steps[row], targets[row] + nth * target_steps[row]
        return Runs(*starts, sizes[row])


def pending_copies(
    ours: PoolMap, rank: int, location: CacheLocation, manifest: Manifest
) -> list[PendingCopies]:
    """This rank's copies, for each of the sender's ranks that it reads from."""
    maps, copies = _checked_maps(ours.layout, location, manifest), []
    pages = np.array(manifest.pages, np.int64), np.array(location.pages, np.int64)
    slots = np.array([manifest.slot]), np.array([location.slot])
    for sender, (pool, theirs) in enumerate(zip(manifest.pools, maps, strict=True)):
        rows = []
        for number, described in enumerate(ours.layout.parts):
            there, here = pages if described.part.paged else slots
            units = np.arange(len(here))
            if described.part.split_axis is not None:
                within = _overlap(theirs.layout.parts[number], sender, described, rank)
            else:
                units = units[share_of(rank, ours.layout.ranks)]
                nearest = rank * len(maps) // ours.layout.ranks
                within = _Within(0, 0, described.unit_bytes) if sender == nearest else None
            if within and len(units):
                columns = np.broadcast_arrays(
                    np.array(described.layers)[:, None],
                    units + location.skipped_pages if described.part.paged else _NO_PAGE,
                    theirs.offsets(number, there[units]) + within.source,
                    ours.offsets(number, here[units]) + within.target,
                    *within[2:],
                )
                rows.append(np.stack(columns).reshape(len(columns), -1))
        if rows:
            copies.append(PendingCopies(pool, theirs.nbytes, np.concatenate(rows, axis=1)))
    return copies


def _checked_maps(
    layout: CacheLayout, location: CacheLocation, manifest: Manifest
) -> list[PoolMap]:
    wrong = TransferError("corrupt", "the manifest does not list this request's cache")
    if not manifest.pools or list(manifest.parts) != _parts(layout, location):
        raise wrong
    if len(manifest.pools) != layout.ranks:
        declared = ((layer, p.part) for p in layout.parts for layer in p.layers)
        try:
            layout = CacheLayout(declared, layout.page_size, len(manifest.pools))
        except ConfigError:
            raise wrong from None
    maps = [PoolMap(layout, pool.pages, pool.states) for pool in manifest.pools]
    last_page = np.asarray(manifest.pages).max(initial=0)
    if len(manifest.pages) != len(location.pages) or not all(
        last_page < m.pages and manifest.slot < m.states and m.nbytes < _MOST_BYTES for m in maps
    ):
        raise wrong
    return maps


def _overlap(theirs: PartLayout, sender: int, ours: PartLayout, rank: int) -> _Within | None:
    """The heads that two ranks have in common, within one row at each end."""
    assert ours.part.split_axis is not None
    axis = ours.part.split_axis + ours.part.paged
    sent, held = theirs.unit_shape[axis], ours.unit_shape[axis]
    first, end = max(sender * sent, rank * held), min((sender + 1) * sent, (rank + 1) * held)
    if first >= end:
        return None
    if sent == held:
        return _Within(0, 0, ours.unit_bytes)
    repeats = prod(ours.unit_shape[:axis])
    head = ours.unit_bytes // (repeats * held)
    starts = (first - sender * sent) * head, (first - rank * held) * head
    return _Within(*starts, (end - first) * head, repeats, sent * head, held * head)


def _parts(layout: CacheLayout, location: CacheLocation) -> list[ManifestPart]:
    """The manifest's description of each part, for the whole model whatever its ranks."""
    return [
        ManifestPart(
            name=p.part.name,
            rows=len(p.layers) * (len(location.pages) if p.part.paged else 1),
            row_bytes=p.unit_bytes * (1 if p.part.split_axis is None else layout.ranks),
        )
        for p in layout.parts
    ]
