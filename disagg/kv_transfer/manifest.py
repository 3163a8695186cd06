"""The manifest of a KV transfer, and the byte ranges that it copies between two ranks.

Both ends derive it from the cache layout alone, so no part needs code of its own.
"""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from disagg.common.errors import ConfigError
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
        parts=_parts(layout.whole, location),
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
    ours: PoolMap, shard: int, location: CacheLocation, manifest: Manifest, siblings: bool = False
) -> list[PendingCopies]:
    """The copies of tensor-parallel rank `shard`, for each of the sender's ranks that it reads.

    Ranks that hold the same heads each pull every Nth page, so that each byte crosses once. They
    then read the rest from each other, as `siblings`. The recurrent state counts as the first page.
    """
    layout, copies = ours.layout, []
    maps = _checked_maps(layout, location, manifest)
    pages = np.array(manifest.pages, np.int64), np.array(location.pages, np.int64)
    slots = np.array([manifest.slot]), np.array([location.slot])
    for pool, theirs in zip(manifest.pools, maps, strict=True):
        rows, numbers = [], {p.part: number for number, p in enumerate(theirs.layout.parts)}
        for number, held in enumerate(layout.parts):
            part, sent_number = held.part, numbers.get(held.part)
            if sent_number is None:
                continue
            sent, shards = theirs.layout.parts[sent_number], theirs.layout.ranks
            if siblings:
                chosen = pool.shard != shard
            else:  # the nearest of the senders that hold the same heads
                holders = part.copies(shards)
                chosen = pool.shard % holders == shard * shards // layout.ranks % holders
            heads = part.heads_of(pool.shard, shards), part.heads_of(shard, layout.ranks)
            layers, at_sender, at_receiver = np.intersect1d(sent.layers, held.layers, True, True)
            there, here = pages if part.paged else slots
            every = part.copies(layout.ranks)
            units = np.arange(len(here))[(pool.shard if siblings else shard) % every :: every]
            if chosen and len(units) and len(layers) and (within := _overlap(held, *heads)):
                columns = np.broadcast_arrays(
                    layers[:, None],
                    units + location.skipped_pages if part.paged else _NO_PAGE,
                    theirs.offsets(sent_number, there[units])[at_sender] + within.source,
                    ours.offsets(number, here[units])[at_receiver] + within.target,
                    *within[2:],
                )
                rows.append(np.stack(columns).reshape(len(columns), -1))
        if rows:
            copies.append(PendingCopies(pool, theirs.nbytes, np.concatenate(rows, axis=1)))
    return copies


def _checked_maps(
    layout: CacheLayout, location: CacheLocation, manifest: Manifest
) -> list[PoolMap]:
    """The sender's pools, which together must hold every shard of every layer once."""
    wrong = TransferError("corrupt", "the manifest does not list this request's cache")
    whole, pools, maps = layout.whole, manifest.pools, []
    shards = max([1, *(pool.shards for pool in pools)])
    stages = [(p.first_layer, p.end_layer or len(whole.layers)) for p in pools]
    held = [
        (p.shard, n)
        for p, run in zip(pools, stages, strict=True)
        for n in whole.layers[slice(*run)]
    ]
    if len(pools) < shards or sorted(held) != list(product(range(shards), whole.layers)):
        raise wrong
    if list(manifest.parts) != _parts(whole, location):
        raise wrong
    for pool, stage in zip(pools, stages, strict=True):
        try:
            theirs = layout.on_another(shards, range(*stage))
        except ConfigError:
            raise wrong from None
        # A host cache lies outside the block, so it is only ever read through its owner's checks.
        if pool.host_offset and (pool.WhichOneof("handle") or pool.host_part >= len(theirs.parts)):
            raise wrong
        apart = theirs.parts[pool.host_part] if pool.host_offset else None  # its host cache
        maps.append(PoolMap(theirs, pool.pages, pool.states, apart))
        if apart:
            maps[-1].starts[pool.host_part] = pool.host_offset
    last_page = np.asarray(manifest.pages).max(initial=0)
    if len(manifest.pages) != len(location.pages) or not all(
        last_page < m.pages and manifest.slot < m.states and m.nbytes < _MOST_BYTES for m in maps
    ):
        raise wrong
    return maps


def _overlap(ours: PartLayout, sent: range, held: range) -> _Within | None:
    """The heads that two ranks have in common, within one row at each end."""
    first, end = max(sent.start, held.start), min(sent.stop, held.stop)
    if first >= end:
        return None
    if sent == held:
        return _Within(0, 0, ours.unit_bytes)
    assert ours.part.split_axis is not None
    repeats = prod(ours.unit_shape[: ours.part.split_axis + ours.part.paged])
    head = ours.unit_bytes // (repeats * len(held))
    starts = (first - sent.start) * head, (first - held.start) * head
    return _Within(*starts, (end - first) * head, repeats, len(sent) * head, len(held) * head)


def _parts(layout: CacheLayout, location: CacheLocation) -> list[ManifestPart]:
    """The manifest's description of each part, from the whole model's layout."""
    return [
        ManifestPart(
            name=p.part.name,
            rows=len(p.layers) * (len(location.pages) if p.part.paged else 1),
            row_bytes=p.unit_bytes,
        )
        for p in layout.parts
    ]
