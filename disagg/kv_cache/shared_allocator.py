"""A reference-counted allocator with LRU eviction, for pages, slots and state snapshots."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, KeysView, Mapping, Sequence
from itertools import islice


class SharedAllocator:
    """Allocates units that requests share. One that is published under a key is never written
    again. It counts as free while nobody holds it, and the least recently used is evicted first.

    Eviction has two stages, so that a unit can be saved first. `reclaim` shows the oldest to
    `on_leaving`, which pins those that it copies. `take` then evicts those that are not pinned.

    A long conversation has thousands of pages, so methods take many units at once.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.on_leaving: Callable[[list[int]], object] = lambda units: None
        self.changed = set[bytes]()  # keys published or withdrawn, until the owner clears them
        self._touched = 0  # units from here on have never been used
        self._blank: list[int] = []  # a stack, so a CPU touches little memory
        self._holders: dict[int, int] = {}
        self._pins: dict[int, int] = {}
        # Published, and held by nobody; oldest first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._unit_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.capacity - len(self._holders)

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def kept(self) -> int:
        """The number of published units that nobody holds."""
        return len(self._idle) + len(self._evictable)

    @property
    def published(self) -> KeysView[bytes]:
        return self._unit_of.keys()

    @property
    def reclaimed(self) -> int:
        """The number of units that can be taken, now or once their copies end."""
        return self.free - len(self._idle)

    def reclaim(self, count: int) -> bool:
        """Starts to make `count` units ready to be taken, and returns whether they are."""
        if (short := count - self.reclaimed) > 0 and self._idle:
            self.on_leaving(oldest := list(islice(self._idle, short)))
            for unit in oldest:
                del self._idle[unit]
            self._retire(oldest)
        return count <= self.capacity - self._touched + len(self._blank) + len(self._evictable)

    def take(self, count: int) -> list[int]:
        if not self.reclaim(count):
            raise LookupError(f"{count} units are not ready")
        units = [self._blank.pop() for _ in range(min(count, len(self._blank)))]
        unused = range(self._touched, self.capacity)[: count - len(units)]
        self._touched += len(unused)
        evicted = list(islice(self._evictable, count - len(units) - len(unused)))
        for unit in evicted:
            del self._evictable[unit]
        self._unpublish(evicted)
        units += [*unused, *evicted]
        self._holders.update(dict.fromkeys(units, 1))
        return units

    def find(self, key: bytes) -> int | None:
        return self._unit_of.get(key)

    def find_all(self, keys: Iterable[bytes]) -> list[int]:
        """The units of those keys that are published."""
        return [unit for unit in map(self._unit_of.get, keys) if unit is not None]

    def keys_of(self, units: Iterable[int]) -> dict[int, bytes]:
        """Of those that are published."""
        return {unit: self._key_of[unit] for unit in filter(self._key_of.__contains__, units)}

    def count_free(self, units: Sequence[int]) -> int:
        return len(units) - sum(map(self._holders.__contains__, units))

    def hold(self, units: Iterable[int]) -> None:
        holders, idle, evictable = self._holders, self._idle, self._evictable
        for unit in units:
            holders[unit] = holders.get(unit, 0) + 1
            if unit in idle:
                del idle[unit]
            elif unit in evictable:
                del evictable[unit]

    def release(self, units: Sequence[int]) -> None:
        """Drops a reference to each. A sequence's last page is evicted first."""
        unheld, keyed = _count_down(self._holders, units), self._key_of
        self._idle.update(dict.fromkeys(filter(keyed.__contains__, unheld)))
        self._retire([unit for unit in unheld if unit not in keyed])

    def pin(self, units: Iterable[int]) -> None:
        """Keeps units from being taken while a copy uses them. They may still count as free."""
        pins, evictable = self._pins, self._evictable
        for unit in units:
            pins[unit] = pins.get(unit, 0) + 1
            if unit in evictable:
                del evictable[unit]

    def unpin(self, units: Sequence[int]) -> None:
        unpinned = _count_down(self._pins, units)
        self._retire([u for u in unpinned if u not in self._holders and u not in self._idle])

    def publish(self, units: Mapping[bytes, int]) -> None:
        """Files held or pinned units under their keys, replacing any others."""
        self.withdraw(self.find_all(units))
        self._unit_of.update(units)
        self._key_of.update(zip(units.values(), units, strict=True))
        self.changed.update(units)

    def withdraw(self, units: Iterable[int]) -> None:
        self._unpublish(published := list(self.keys_of(units)))
        unheld = [unit for unit in published if unit in self._idle or unit in self._evictable]
        for unit in unheld:
            del (self._idle if unit in self._idle else self._evictable)[unit]
        self._retire(unheld)

    def _unpublish(self, units: Sequence[int]) -> None:
        keys = list(map(self._key_of.pop, units))
        for key in keys:
            del self._unit_of[key]
        self.changed.update(keys)

    def _retire(self, units: Sequence[int]) -> None:
        for unit in units:
            if unit in self._pins:
                continue  # until `unpin`
            if unit in self._key_of:
                self._evictable[unit] = None
            else:
                self._blank.append(unit)


def _count_down(counts: dict[int, int], units: Sequence[int]) -> list[int]:
    """Returns those that reach zero, the last first. A release too many raises."""
    ended = []
    for unit in reversed(units):
        if left := counts.pop(unit) - 1:
            counts[unit] = left
        else:
            ended.append(unit)
    return ended
