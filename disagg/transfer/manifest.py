"""What one request's hand-over moves, as runs of bytes between the pools of two ranks.

Both ends derive it from the cache layout alone, so no part needs code of its own.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from disagg.cache.parts import CacheLayout, PartLayout
from disagg.cache.pools import PoolMap
from disagg.engine.spread import share_of
from disagg.errors import ConfigError
from disagg.transfer.errors import TransferError
from disagg.v1.worker_pb2 import Manifest, ManifestPart, Pool
from disagg_kernels.copy import Runs

_MOST_BYTES = 1 << 48  # of a pool


class Holding(NamedTuple):
    """A request's cache at one end. It is in the same places on every rank."""

    pages: Sequence[int]  # those that move
    slot: int
    skipped_pages: int  # before those: the receiver has them


def manifest_of(
    layout: CacheLayout, holding: Holding, pools: Sequence[Pool], cached_tokens: int
) -> Manifest:
    return Manifest(
        parts=_parts(layout, holding),
        pages=holding.pages,
        slot=holding.slot,
        pools=pools,
        cached_tokens=cached_tokens,
    )


class _Rows(NamedTuple):
    """Of one part. Offsets are [layers, units]; each row is one run, or several."""

    described: PartLayout
    numbers: np.ndarray  # of the units, among those that move
    sources: np.ndarray
    targets: np.ndarray
    within: Runs  # of each row
    left: np.ndarray  # not yet taken


class Cargo:
    """What this rank has yet to copy from one of the sender's. Where a row is written follows from
    the receiver's own holding; the manifest only says where it is read."""

    def __init__(self, pool: Pool, nbytes: int, rows: list[_Rows], skipped_pages: int) -> None:
        self.pool, self.pool_bytes, self._rows, self._skipped = pool, nbytes, rows, skipped_pages

    def take(self, pages: int, layers: float) -> Runs:
        """What is left of the prompt's first `pages` pages, and of the model's first `layers`."""
        runs = []
        for described, numbers, sources, targets, within, left in self._rows:
            ready = (np.array(described.layers) < layers)[:, None]
            ready = (ready | described.part.paged & (numbers < pages - self._skipped)) & left
            left ^= ready
            starts = (sources[ready, None] + within.sources, targets[ready, None] + within.targets)
            runs.append(Runs.equal(starts[0].ravel(), starts[1].ravel(), within.sizes[0]))
        return Runs.join(runs)


def cargoes_of(ours: PoolMap, rank: int, holding: Holding, manifest: Manifest) -> list[Cargo]:
    """One for each of the sender's ranks that this rank reads from."""
    maps, cargoes = _checked_maps(ours.layout, holding, manifest), []
    pages = np.array(manifest.pages, np.int64), np.array(holding.pages, np.int64)
    slots = np.array([manifest.slot]), np.array([holding.slot])
    for sender, (pool, theirs) in enumerate(zip(manifest.pools, maps, strict=True)):
        rows = []
        for number, described in enumerate(ours.layout.parts):
            there, here = pages if described.part.paged else slots
            numbers = np.arange(len(here))
            if described.part.split_axis is not None:
                within = _overlap(theirs.layout.parts[number], sender, described, rank)
            else:
                numbers = numbers[share_of(rank, ours.layout.ranks)]
                nearest = rank * len(maps) // ours.layout.ranks
                within = _whole(described) if sender == nearest else None
            if within and len(numbers):
                ends = theirs.offsets(number, there[numbers]), ours.offsets(number, here[numbers])
                rows.append(_Rows(described, numbers, *ends, within, np.ones(ends[0].shape, bool)))
        if rows:
            cargoes.append(Cargo(pool, theirs.nbytes, rows, holding.skipped_pages))
    return cargoes


def _checked_maps(layout: CacheLayout, holding: Holding, manifest: Manifest) -> list[PoolMap]:
    wrong = TransferError("corrupt", "the manifest does not list this request's cache")
    if not manifest.pools or list(manifest.parts) != _parts(layout, holding):
        raise wrong
    if len(manifest.pools) != layout.ranks:
        declared = ((layer, p.part) for p in layout.parts for layer in p.layers)
        try:
            layout = CacheLayout(declared, layout.page_size, len(manifest.pools))
        except ConfigError:
            raise wrong from None
    maps = [PoolMap(layout, pool.pages, pool.states) for pool in manifest.pools]
    last_page = np.asarray(manifest.pages).max(initial=0)
    if len(manifest.pages) != len(holding.pages) or not all(
        last_page < m.pages and manifest.slot < m.states and m.nbytes < _MOST_BYTES for m in maps
    ):
        raise wrong
    return maps


def _whole(described: PartLayout) -> Runs:
    return Runs.equal(np.zeros(1, np.int64), np.zeros(1, np.int64), described.unit_bytes)


def _overlap(theirs: PartLayout, sender: int, ours: PartLayout, rank: int) -> Runs | None:
    """The heads that two ranks have in common, within one row at each end."""
    assert ours.part.split_axis is not None
    axis = ours.part.split_axis + ours.part.paged
    sent, held = theirs.unit_shape[axis], ours.unit_shape[axis]
    first, end = max(sender * sent, rank * held), min((sender + 1) * sent, (rank + 1) * held)
    if first >= end:
        return None
    if sent == held:
        return _whole(ours)
    outer = np.arange(prod(ours.unit_shape[:axis]))
    head_bytes = ours.unit_bytes // (len(outer) * held)
    sources = (outer * sent + first - sender * sent) * head_bytes
    targets = (outer * held + first - rank * held) * head_bytes
    return Runs.equal(sources, targets, (end - first) * head_bytes)


def _parts(layout: CacheLayout, holding: Holding) -> list[ManifestPart]:
    """Of the whole model, whatever its ranks."""
    return [
        ManifestPart(
            name=p.part.name,
            rows=len(p.layers) * (len(holding.pages) if p.part.paged else 1),
            row_bytes=p.unit_bytes * (1 if p.part.split_axis is None else layout.ranks),
        )
        for p in layout.parts
    ]
