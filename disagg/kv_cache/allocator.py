"""A free list of pages or slots."""


class Allocator:
    """Allocates the most recently freed units first, so a CPU touches little of its memory."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._free = list(range(capacity - 1, -1, -1))
        self._held: set[int] = set()

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def in_use(self) -> int:
        return len(self._held)

    def take(self, count: int) -> list[int]:
        units = [self._free.pop() for _ in range(count)]
        self._held.update(units)
        return units

    def release(self, units: list[int]) -> None:
        for unit in reversed(units):
            self._held.remove(unit)  # a second release raises
            self._free.append(unit)
