"""A reference-counted allocator with LRU eviction, for pages, slots and state snapshots."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile


class SharedAllocator:
    """Allocates units that requests share. One that is published under a key is never written
    again. It counts as free while nobody holds it, and the least recently used is evicted first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._blank = list(range(capacity))[::-1]  # a stack, so a CPU touches little memory
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # oldest first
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
        return len(self._idle)

    def take(self, count: int) -> list[int]:
        while len(self._blank) < count:
            self.withdraw([next(iter(self._idle))])
        units = [self._blank.pop() for _ in range(count)]
        self._holders.update(dict.fromkeys(units, 1))
        return units

    def find(self, key: bytes) -> int | None:
        return self._unit_of.get(key)

    def find_run(self, keys: Iterable[bytes]) -> list[int]:
        """The units of these keys, up to the first that is missing."""
        return [self._unit_of[key] for key in takewhile(self._unit_of.__contains__, keys)]

    def count_idle(self, units: Iterable[int]) -> int:
        return sum(map(self._idle.__contains__, units))

    def hold(self, units: Iterable[int]) -> None:
        for unit in units:
            self._holders[unit] = self._holders.get(unit, 0) + 1
            self._idle.pop(unit, None)

    def release(self, units: Sequence[int]) -> None:
        """Drops a reference to each. A sequence's last page is evicted first."""
        for unit in reversed(units):
            if holders := self._holders.pop(unit) - 1:  # a release too many raises
                self._holders[unit] = holders
            elif unit in self._key_of:
                self._idle[unit] = None
            else:
                self._blank.append(unit)

    def publish(self, key: bytes, unit: int) -> None:
        """Files a held unit under a key, replacing any other."""
        if (other := self._unit_of.get(key)) is not None:
            self.withdraw([other])
        self._unit_of[key], self._key_of[unit] = unit, key

    def withdraw(self, units: Iterable[int]) -> None:
        for unit in units:
            if unit in self._key_of:
                del self._unit_of[self._key_of.pop(unit)]
            if unit in self._idle:
                del self._idle[unit]
                self._blank.append(unit)
