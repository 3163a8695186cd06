"""One rank's host and disk tiers, and the threads that copy to and from them beside the steps."""

import contextlib
import logging
import mmap
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from disagg.kv_cache.disk import DiskStore
from disagg.kv_cache.moves import Copy, Entry, Kind, Move, Outcome
from disagg.kv_cache.pools import CachePools
from disagg.kv_cache.staging import Lane, Piece, pieces, units_a_piece

log = logging.getLogger(__name__)

# Apart, so that a slow disk delays no other copy. Writes and deletions must keep their order.
_THREADS = dict(offload=2, load=4, read=4, write=1)
_LANES = 6
_FILES_A_TASK = 64  # all in the disk's queue at once; more threads would only contend for the GIL

_Task = Callable[[], Sequence[Entry]]  # returns the files that failed


class Mover:
    """Carries out moves. The host tier has `host_units` pages and states, whose memory is taken
    from the system only as they are first written."""

    def __init__(
        self, cache: CachePools, host_units: Sequence[int], disk: DiskStore | None = None
    ) -> None:
        self.disk, self._sizes = disk, (cache.layout.page_bytes, cache.layout.slot_bytes)
        self.host = [
            _host_rows(units, size, huge_pages=cache.memory.is_cuda)
            for units, size in zip(host_units, self._sizes, strict=True)
        ]
        self._lanes = queue.LifoQueue[Lane]()
        for _ in range(_LANES if any(host_units) else 0):
            self._lanes.put(Lane(cache))
        self._starter = ThreadPoolExecutor(1, "moves")
        self._threads = {name: ThreadPoolExecutor(n, name) for name, n in _THREADS.items()}

    def start(self, move: Move, wait: Callable[[], None], done: Callable[[Outcome], None]) -> None:
        """`wait` returns when the earlier steps have ended. `done` is called on another thread."""
        self._starter.submit(self._begin, move, wait, done)

    def close(self) -> None:
        """Ends the copies that have been started, and unlocks the disk tier's folder."""
        for threads in (self._starter, *self._threads.values()):
            threads.shutdown()
        if self.disk:
            self.disk.close()

    def _begin(self, move: Move, wait: Callable[[], None], done: Callable[[Outcome], None]) -> None:
        try:
            wait()
            began = time.perf_counter()
            # The largest units first: one thread reads a whole state, which must not start last.
            tasks = [
                self._threads["write" if copy.action == "delete" else copy.action].submit(task)
                for copy in sorted(move.copies, key=lambda copy: -self._sizes[copy.kind])
                for task in self._tasks(copy)
            ]
        except Exception as error:
            return done(Outcome(move.number, error=repr(error)))
        left, lock = set(tasks), threading.Lock()

        def end(task: Future[Sequence[Entry]]) -> None:
            with lock:
                left.remove(task)
                if left:
                    return
            if error := next(filter(None, (each.exception() for each in tasks)), None):
                log.error("a copy between the prefix cache's tiers failed", exc_info=error)
                return done(Outcome(move.number, error=repr(error)))
            failed = [entry for each in tasks for entry in each.result()]
            done(Outcome(move.number, time.perf_counter() - began, failed))

        for task in tasks:
            task.add_done_callback(end)
        if not tasks:
            done(Outcome(move.number))

    def _tasks(self, copy: Copy) -> Iterator[_Task]:
        kind, size = copy.kind, self._sizes[copy.kind]
        if copy.action in ("offload", "load"):
            for piece in pieces(kind, copy.device, copy.host, size):
                yield partial(self._copy, getattr(Lane, copy.action), piece, self.host[kind])
        elif copy.action == "read":
            step = min(units_a_piece(size), _FILES_A_TASK)
            for n in range(0, len(copy.keys), step):
                yield partial(self._read, kind, copy.keys[n : n + step], copy.device[n : n + step])
        else:
            yield partial(self._write if copy.action == "write" else self._delete, copy)

    def _copy(
        self, way: Callable[[Lane, Piece, np.ndarray], None], piece: Piece, rows: np.ndarray
    ) -> list[Entry]:
        lane = self._lanes.get()
        try:
            way(lane, piece, rows)
        finally:
            self._lanes.put(lane)
        return []

    def _read(self, kind: Kind, keys: Sequence[bytes], device: Sequence[int]) -> list[Entry]:
        assert self.disk
        rows = np.empty((len(keys), self._sizes[kind]), np.uint8)
        sound = self.disk.read(kind, keys, rows)
        for piece in pieces(kind, [device[n] for n in sound], sound, rows.shape[1]):
            self._copy(Lane.load, piece, rows)
        return [(kind, key) for n, key in enumerate(keys) if n not in sound]

    def _write(self, copy: Copy) -> list[Entry]:
        assert self.disk
        kind, units = copy.kind, zip(copy.keys, copy.host, strict=True)
        return [
            (kind, key) for key, n in units if not self.disk.write(kind, key, self.host[kind][n])
        ]

    def _delete(self, copy: Copy) -> list[Entry]:
        assert self.disk
        for key in copy.keys:
            self.disk.delete(copy.kind, key)
        return []


def _host_rows(units: int, size: int, huge_pages: bool) -> np.ndarray:
    """uint8 [units, size], none of it resident yet."""
    if not units * size:
        return np.empty((units, size), np.uint8)
    memory = mmap.mmap(-1, units * size, flags=mmap.MAP_PRIVATE)
    if huge_pages:  # or page faults would bound the first offloads
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8).reshape(units, size)
