"""Keeps the drivers of a worker's data-parallel groups on the same step.

The groups share the experts, so while any has work, all must step. They then all-gather the size
of each step. When all are idle they stop, and the first to get work wakes the others.
"""

import contextlib
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait

import torch

from disagg.distributed.collectives import Axis

_STOP = -1


class Lockstep:
    """`links` join group 0's driver to the others. `wake` is called from another thread."""

    def __init__(self, drivers: Axis, links: list[Connection]) -> None:
        self.wake: Callable[[], object] = lambda: None
        self._drivers, self._links, self._sending = drivers, links, threading.Lock()
        self._running = self._stopped = False
        # Busy periods are numbered, so that a late call to one that has ended is ignored.
        self._period, self._called_to = 1, 0
        threading.Thread(target=self._listen, name="lockstep", daemon=True).start()

    def exchange(self, decodes: int, prompt_tokens: int, drafts: int = 0) -> list[list[int]] | None:
        """Every group's counts for the next step, or None if no group has work."""
        if not self._running and self._called_to < self._period:
            if self._stopped or not (decodes or prompt_tokens):
                return None
            self._call(self._period)
        counts = self._drivers.all_gather(torch.tensor([[decodes, prompt_tokens, drafts]])).tolist()
        self._stopped = any(_STOP in row for row in counts)
        self._running = not self._stopped and any(map(any, counts))
        self._period += not self._running
        return counts if self._running else None

    def stop(self) -> None:
        """No group steps after this."""
        self.exchange(_STOP, 0)

    def _call(self, period: int) -> None:
        with self._sending:
            for link in self._links:
                link.send_bytes(period.to_bytes(8))

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):  # a lost rank is noticed by gRPC
            while not self._stopped:
                for link in wait(self._links, timeout=1):
                    assert isinstance(link, Connection)
                    if (period := int.from_bytes(link.recv_bytes())) > self._called_to:
                        self._called_to = period
                        if not self._drivers.rank:
                            self._call(period)
                        self.wake()
