"""The prefix cache's tiers: what the device, host memory and the disk have, and the moves between.

A unit is offloaded shortly before the device would evict it, so the host adds to the device's room.
With a disk, a request's units are also saved as it ends, so that they outlive the process.

A move pins its units on the device and holds those on the host, until it has ended on every rank.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import count, filterfalse
from typing import NamedTuple

from disagg.common.metrics import WorkerMetrics
from disagg.engine.scheduler.disk_index import DiskIndex
from disagg.engine.scheduler.speeds import Speeds
from disagg.kv_cache.moves import Copy, Entry, Kind, Move, Outcome
from disagg.kv_cache.shared_allocator import SharedAllocator

# The share of the device's pages, and of its snapshots, that is kept ready to be taken.
_RESERVES = 1 / 8, 1 / 4
# Each action's tier and direction, in the metrics.
_TRAFFIC = dict(
    offload=("host", "store"), load=("host", "load"), write=("disk", "store"), read=("disk", "load")
)


class Tier(IntEnum):
    DEVICE = 0
    HOST = 1
    DISK = 2

    @property
    def label(self) -> str:
        return self.name.lower()


class TierSizes(NamedTuple):
    """Pairs are for a page and for a state. Bytes are those of the rank that has most."""

    unit_bytes: Sequence[int] = (0, 0)
    host_units: Sequence[int] = (0, 0)
    disk_bytes: int = 0
    file_bytes: Sequence[int] = (0, 0)
    on_disk: Sequence[Entry] = ()  # at start-up, oldest first


NO_TIERS = TierSizes()


class StateRow(NamedTuple):
    """A slot or a snapshot, and its row of the state pools."""

    pool: SharedAllocator
    unit: int
    row: int
    decoded_to: int = 0  # a decoding slot's tokens, whose last may be uncommitted


@dataclass
class Swap:
    """Host units with a preempted request's unpublished pages, and its state if it has one."""

    units: tuple[list[int], list[int]]
    saved: bool = False


class Tiers:
    """`slots` is the row of the first snapshot. `damaged` collects the entries that the disk
    failed to give back."""

    def __init__(
        self,
        pages: SharedAllocator,
        snapshots: SharedAllocator,
        slots: int,
        sizes: TierSizes,
        metrics: WorkerMetrics,
    ) -> None:
        self.device, self.host = (pages, snapshots), tuple(map(SharedAllocator, sizes.host_units))
        self.unit_bytes, self.speeds = sizes.unit_bytes, Speeds()
        self.disk, self.damaged = DiskIndex(sizes.disk_bytes, sizes.file_bytes), set[Entry]()
        self._first_rows, self._metrics = (0, slots), metrics
        self._numbers, self._new_moves = count(), list[Move]()
        self._endings: dict[int, Callable[[Outcome], object]] = {}
        self._offloading, self._writing = set[Entry](), set[Entry]()
        self._reserves: list[tuple[SharedAllocator, int]] = []
        for kind, device, host in zip(Kind, self.device, self.host, strict=True):
            if host.capacity and device.capacity:
                device.on_leaving = partial(self._spill, kind)
                self._reserves.append((device, max(int(device.capacity * _RESERVES[kind]), 1)))
        self.disk.add(sizes.on_disk)
        self.disk.confirm(sizes.on_disk)
        self._delete(self.disk.shrink(self.disk.limit))

    @property
    def moving(self) -> bool:
        return bool(self._endings)

    @property
    def page_capacity(self) -> int:
        on_disk = self.disk.limit // max(self.disk.file_bytes[Kind.PAGE], 1)
        return max(self.device[Kind.PAGE].capacity + self.host[Kind.PAGE].capacity, on_disk)

    def nbytes(self, tier: Tier) -> int:
        if tier is Tier.DISK:
            return self.disk.nbytes
        pools = self.host if tier is Tier.HOST else self.device
        return sum(len(pools[kind].published) * self.unit_bytes[kind] for kind in Kind)

    def where(self, kind: Kind, key: bytes) -> Tier | None:
        """The quickest tier that has an entry."""
        if self.device[kind].find(key) is not None:
            return Tier.DEVICE
        if self.host[kind].find(key) is not None:
            return Tier.HOST
        return Tier.DISK if self.disk.readable((kind, key)) else None

    def locate(self, keys: Iterable[bytes]) -> list[Tier]:
        """The quickest tier of each page, up to the first that none has."""
        device, host = self.device[Kind.PAGE].published, self.host[Kind.PAGE].published
        tiers, (on_device, on_host, on_disk) = [], Tier
        for key in keys:
            if key in device:
                tiers.append(on_device)
            elif key in host:
                tiers.append(on_host)
            elif self.disk.readable((Kind.PAGE, key)):
                tiers.append(on_disk)
            else:
                break
        return tiers

    def absent(self, kind: Kind, keys: Iterable[bytes]) -> set[bytes]:
        """Those that no tier has."""
        for pools in (self.host, self.device):
            keys = filterfalse(pools[kind].published.__contains__, keys)
        return {key for key in keys if not self.disk.readable((kind, key))}

    def take_changes(self, kind: Kind) -> set[bytes]:
        """The keys that any tier has gained or lost since the last call."""
        each = self.device[kind].changed, self.host[kind].changed, self.disk.changed[kind]
        changed = set[bytes]().union(*each)
        for keys in each:
            keys.clear()
        return changed

    def snapshot_row(self, snapshot: int) -> StateRow:
        return StateRow(self.device[Kind.STATE], snapshot, self._first_rows[Kind.STATE] + snapshot)

    def take_moves(self) -> list[Move]:
        """The moves to start now. Each must be reported to `finish`."""
        for pool, reserve in self._reserves:
            if pool.reclaimed < reserve:
                pool.reclaim(reserve + reserve // 4)  # more, so that few steps have a move
        moves, self._new_moves = self._new_moves, []
        return moves

    def finish(self, outcome: Outcome) -> None:
        self._endings[outcome.number](outcome)
        del self._endings[outcome.number]  # only now, so `moving` holds if another move follows

    def submit(
        self,
        copies: Iterable[Copy],
        then: Callable[[Outcome], object],
        commits: Sequence[Sequence[int]] = (),
    ) -> None:
        move = Move(next(self._numbers), [c for c in copies if c.device or c.keys], commits)
        for copy in move.copies:
            if labels := _TRAFFIC.get(copy.action):
                nbytes = len(copy.device or copy.keys) * self.unit_bytes[copy.kind]
                self._metrics.prefix_copies.labels(*labels).inc(nbytes)
        self._new_moves.append(move)
        self._endings[move.number] = then

    def persist(self, keys: Sequence[bytes]) -> None:
        """Saves a sequence's pages, and the snapshots along it, to the disk if there is one."""
        for kind in Kind if self.disk.limit else ():
            missing = [key for key in keys if (kind, key) not in self.disk]
            self._offload(
                kind, self.device[kind].find_all(missing), partial(self._write, kind, keys)
            )

    def forget(self, kind: Kind, keys: Sequence[bytes]) -> None:
        """Removes entries from every tier."""
        for pool in (self.device[kind], self.host[kind]):
            pool.withdraw(pool.find_all(keys))
        self._delete(self.disk.remove((kind, key) for key in keys))

    def swap_out(self, pages: list[int], state: StateRow | None) -> Swap | None:
        """Copies a request's own units to the host, if that has room. They can be released now."""
        rows = pages, [state.row] if state else []
        if any(len(rows[kind]) > self.host[kind].free for kind in Kind):
            return None
        swap = Swap(
            (self.host[Kind.PAGE].take(len(pages)), self.host[Kind.STATE].take(bool(state)))
        )
        copies = [Copy("offload", kind, rows[kind], swap.units[kind]) for kind in Kind]
        self._move(copies, state, lambda _: setattr(swap, "saved", True))
        return swap

    def drop(self, swap: Swap) -> None:
        for kind in Kind:
            self.host[kind].release(swap.units[kind])

    def load(
        self,
        wanted: Sequence[dict[bytes, int]],
        state: StateRow | None,
        swapped: tuple[Swap, list[int]] | None,
        then: Callable[[bool], object],
    ) -> None:
        """Brings each kind's keys from the host or the disk to their rows, and a swap to its pages.
        `state` is the row that is written. The pages are published, and `then` is told whether
        everything arrived."""
        copies = []
        for kind, host, rows in zip(Kind, self.host, wanted, strict=True):
            near = list(filter(host.published.__contains__, rows))
            far = list(filterfalse(host.published.__contains__, rows))
            copies.append(Copy("load", kind, [rows[key] for key in near], host.find_all(near)))
            copies.append(Copy("read", kind, [rows[key] for key in far], keys=far))
            self.disk.touch([(kind, key) for key in far])
        if swapped:
            swap, pages = swapped
            copies.append(Copy("load", Kind.PAGE, pages, swap.units[Kind.PAGE]))
            copies.append(Copy("load", Kind.STATE, [state.row] if state else [], swap.units[1]))

        def end(outcome: Outcome) -> None:
            self._record_speed(copies, outcome.seconds)
            self.damaged.update(outcome.failed)
            self._delete(self.disk.remove(outcome.failed))
            # Not those that failed, were forgotten meanwhile, or are on the device again.
            pages, device = wanted[Kind.PAGE], self.device[Kind.PAGE]
            left_out = self.absent(Kind.PAGE, pages) | (device.published & pages)
            left_out.update(key for kind, key in outcome.failed if kind is Kind.PAGE)
            device.publish({key: page for key, page in pages.items() if key not in left_out})
            then(not outcome.failed)

        self._move(copies, state, end)

    def _move(
        self, copies: Sequence[Copy], state: StateRow | None, then: Callable[[Outcome], object]
    ) -> None:
        """Submits copies whose units may be released before they end."""
        pages = [page for copy in copies if copy.kind is Kind.PAGE for page in copy.device]
        pinned = [(self.device[Kind.PAGE], pages), *([(state.pool, [state.unit])] if state else ())]
        for pool, units in pinned:
            pool.pin(units)
        for copy in copies:
            self.host[copy.kind].hold(copy.host)

        def end(outcome: Outcome) -> None:
            then(outcome)
            for pool, units in pinned:
                pool.unpin(units)
            for copy in copies:
                self.host[copy.kind].release(copy.host)

        commits = [(state.row, state.decoded_to)] if state and state.decoded_to else []
        self.submit(copies, end, commits)

    def _spill(self, kind: Kind, leaving: list[int]) -> None:
        units = leaving[::-1]  # a sequence's first page first
        keys = list(self.device[kind].keys_of(units).values())
        self._offload(kind, units, partial(self._write, kind, keys))

    def _offload(self, kind: Kind, units: list[int], then: Callable[[], None]) -> None:
        """Copies published units that the host lacks: the first of them, if not all fit."""
        device, host = self.device[kind], self.host[kind]
        keys, stored = device.keys_of(units), host.published
        host.hold(present := host.find_all(keys.values()))
        new = [u for u, k in keys.items() if k not in stored and (kind, k) not in self._offloading]
        del new[host.free :]
        targets, entries = host.take(len(new)), [(kind, keys[unit]) for unit in new]
        self._offloading.update(entries)
        device.pin(new)

        def end(_: Outcome | None) -> None:
            self._offloading.difference_update(entries)
            kept = device.keys_of(new)  # some may have been forgotten meanwhile
            host.publish({keys[u]: to for u, to in zip(new, targets, strict=True) if u in kept})
            device.unpin(new)
            then()
            host.release(present + targets)

        if new:
            rows = [self._first_rows[kind] + unit for unit in new]
            self.submit([Copy("offload", kind, rows, targets)], end)
        else:
            end(None)

    def _write(self, kind: Kind, keys: Sequence[bytes]) -> None:
        """Writes those that the host has and the disk lacks, unless the disk is far behind."""
        disk, host = self.disk, self.host[kind]
        if not disk.limit:
            return
        entries = [(kind, key) for key in keys]
        new = [e for e in entries if e not in disk and host.find(e[1]) is not None]
        backlog = sum(of is kind for of, _ in self._writing) if new else 0
        new = [e for e in new if e not in self._writing and 2 * backlog <= host.capacity]
        disk.add(new)
        disk.touch(entries)
        self._delete(disk.shrink(disk.limit))
        if not (new := [entry for entry in new if entry in disk]):
            return

        def end(outcome: Outcome) -> None:
            self._writing.difference_update(new)
            if failed := disk.remove(outcome.failed):  # it may be full: make room for the next
                self._delete(
                    failed + disk.shrink(disk.nbytes - len(failed) * disk.file_bytes[kind])
                )
            disk.confirm(new)

        self._writing.update(new)
        written = [key for _, key in new]
        self._move([Copy("write", kind, host=host.find_all(written), keys=written)], None, end)

    def _delete(self, entries: Sequence[Entry]) -> None:
        if entries:
            by_kind = [[key for of, key in entries if of is kind] for kind in Kind]
            self.submit((Copy("delete", kind, keys=by_kind[kind]) for kind in Kind), lambda _: None)

    def _record_speed(self, copies: Sequence[Copy], seconds: float) -> None:
        action = "read" if any(copy.keys for copy in copies) else "load"
        moved = (len(c.device) * self.unit_bytes[c.kind] for c in copies if c.action == action)
        self.speeds.record_load(_TRAFFIC[action][0], sum(moved), seconds)
