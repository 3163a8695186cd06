"""A reference-counted allocator with LRU eviction, for pages, slots and state snapshots."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, takewhile


class SharedAllocator:
    """Allocates units that requests share. One that is published under a key is never written
    again. It counts as free while nobody holds it, and the least recently used is evicted first.

    Eviction has two stages, so that a unit can be saved first. `reclaim` shows the oldest to
    `on_leaving`, which pins those that it copies. `take` then evicts those that are not pinned.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.on_leaving: Callable[[list[int]], object] = lambda units: None
        self.on_change: Callable[[bytes], object] = lambda key: None  # published or withdrawn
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
    def published(self) -> int:
        return len(self._key_of)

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
                self._retire(unit)
        return count <= self.capacity - self._touched + len(self._blank) + len(self._evictable)

    def take(self, count: int) -> list[int]:
        if not self.reclaim(count):
            raise LookupError(f"{count} units are not ready")
        units = []
        for _ in range(count):
            if not self._blank and self._touched < self.capacity:
                self._blank.append(self._touched)
                self._touched += 1
            elif not self._blank:
                self.withdraw([next(iter(self._evictable))])
            units.append(self._blank.pop())
        self._holders.update(dict.fromkeys(units, 1))
        return units

    def find(self, key: bytes) -> int | None:
        return self._unit_of.get(key)

    def find_all(self, keys: Iterable[bytes]) -> list[int]:
        """The units of those keys that are published."""
        return [unit for unit in map(self._unit_of.get, keys) if unit is not None]

    def count_run(self, keys: Iterable[bytes]) -> int:
        """How many keys are published before the first that is not."""
        return len(list(takewhile(self._unit_of.__contains__, keys)))

    def key_of(self, unit: int) -> bytes | None:
        return self._key_of.get(unit)

    def count_free(self, units: Sequence[int]) -> int:
        return len(units) - sum(map(self._holders.__contains__, units))

    def hold(self, units: Iterable[int]) -> None:
        for unit in units:
            self._holders[unit] = self._holders.get(unit, 0) + 1
            self._idle.pop(unit, None)
            self._evictable.pop(unit, None)

    def release(self, units: Sequence[int]) -> None:
        """Drops a reference to each. A sequence's last page is evicted first."""
        for unit in reversed(units):
            if holders := self._holders.pop(unit) - 1:  # a release too many raises
                self._holders[unit] = holders
            elif unit in self._key_of:
                self._idle[unit] = None
            else:
                self._retire(unit)

    def pin(self, units: Iterable[int]) -> None:
        """Keeps units from being taken while a copy uses them. They may still count as free."""
        for unit in units:
            self._pins[unit] = self._pins.get(unit, 0) + 1
            self._evictable.pop(unit, None)

    def unpin(self, units: Sequence[int]) -> None:
        for unit in reversed(units):
            if pins := self._pins.pop(unit) - 1:
                self._pins[unit] = pins
            elif unit not in self._holders and unit not in self._idle:
                self._retire(unit)

    def publish(self, key: bytes, unit: int) -> None:
        """Files a held or pinned unit under a key, replacing any other."""
        if (other := self._unit_of.get(key)) is not None:
            self.withdraw([other])
        self._unit_of[key], self._key_of[unit] = unit, key
        self.on_change(key)

    def withdraw(self, units: Iterable[int]) -> None:
        for unit in units:
            if (key := self._key_of.pop(unit, None)) is not None:
                del self._unit_of[key]
                self.on_change(key)
            for unheld in (self._idle, self._evictable):
                if unit in unheld:
                    del unheld[unit]
                    self._retire(unit)

    def _retire(self, unit: int) -> None:
        if unit in self._pins:
            return  # until `unpin`
        if unit in self._key_of:
            self._evictable[unit] = None
        else:
            self._blank.append(unit)
