"""The keys that a prefix cache holds in any of its tiers, and their changes, for gateways."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from disagg.kv_cache.shared_allocator import SharedAllocator

Changes = dict[bytes, bool]  # whether each key was stored, or evicted


class KeyLog:
    """A key is stored when the first attached allocator publishes it, and evicted when the last
    withdraws it. Any thread may write or read."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._copies: dict[bytes, int] = {}
        self._unread: dict[object, Changes] = {}  # by reader

    def attach(self, allocator: SharedAllocator) -> None:
        """Follows an allocator that has published nothing yet."""
        allocator.on_change = self.record

    def record(self, key: bytes, stored: bool) -> None:
        with self._lock:
            before = self._copies.pop(key, 0)
            if after := before + (1 if stored else -1):
                self._copies[key] = after
            if not (before and after):
                for changes in self._unread.values():
                    # Opposites cancel, so a reader that stalls costs at most twice the keys.
                    if changes.pop(key, None) is None:
                        changes[key] = stored

    @contextmanager
    def follow(self) -> Iterator[Callable[[], Changes]]:
        """Yields a function that returns the changes since its last call: at first, every key."""

        def read() -> Changes:
            with self._lock:
                changes, self._unread[read] = self._unread[read], {}
            return changes

        with self._lock:
            self._unread[read] = dict.fromkeys(self._copies, True)
        try:
            yield read
        finally:
            with self._lock:
                del self._unread[read]
