"""The entries that the disk tier has, in the order of their use."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from disagg.kv_cache.moves import Entry


class DiskIndex:
    """`file_bytes` are those of a page and of a state. An entry takes its room when its write
    starts, and can be found once that has ended."""

    def __init__(self, limit: int, file_bytes: Sequence[int]) -> None:
        self.limit, self.file_bytes, self.nbytes = limit, file_bytes, 0
        self.changed = set[bytes](), set[bytes]()  # of each kind, until the owner clears them
        self._written: OrderedDict[Entry, bool] = OrderedDict()  # oldest first

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._written

    def readable(self, entry: Entry) -> bool:
        return self._written.get(entry, False)

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._written[entry] = False
            self.nbytes += self.file_bytes[entry[0]]

    def confirm(self, entries: Iterable[Entry]) -> None:
        for entry in filter(self.__contains__, entries):
            self._written[entry] = True
            self.changed[entry[0]].add(entry[1])

    def touch(self, entries: Sequence[Entry]) -> None:
        """Marks entries as used. A sequence's last page is evicted first."""
        for entry in filter(self.__contains__, reversed(entries)):
            self._written.move_to_end(entry)

    def remove(self, entries: Iterable[Entry]) -> list[Entry]:
        """Returns those that it had."""
        removed = []
        for entry in filter(self.__contains__, entries):
            del self._written[entry]
            self.nbytes -= self.file_bytes[entry[0]]
            self.changed[entry[0]].add(entry[1])
            removed.append(entry)
        return removed

    def shrink(self, nbytes: int) -> list[Entry]:
        """Removes and returns the least recently used, until the rest fit in `nbytes`."""
        evicted = []
        while self._written and self.nbytes > nbytes:
            evicted += self.remove([next(iter(self._written))])
        return evicted
