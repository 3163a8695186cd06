"""Autoscaling: prefill workers by queued prompt tokens, decode workers by KV cache usage."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean

from disagg.v1.worker_pb2 import WorkerStatus

# A worker's load is 1 when its cache is full, or when this many prefill chunks wait for it.
CHUNKS_AT_FULL_LOAD = 2
GROW_ABOVE = 0.8
SHRINK_BELOW = 0.5  # what each would carry with one fewer, so that it does not grow again at once
SHRINK_WINDOWS = 6


def prefill_load(statuses: Sequence[WorkerStatus], chunk_size: int) -> float:
    return sum(s.queued_tokens for s in statuses) / (CHUNKS_AT_FULL_LOAD * chunk_size)


def decode_load(statuses: Sequence[WorkerStatus]) -> float:
    """The sum of the workers' cache usage. One with a queue counts as full."""
    return sum(
        1.0 if s.requests_waiting else max(s.pages_in_use / s.pages, s.slots_in_use / s.slots)
        for s in statuses
    )


class Autoscaler:
    """One role's autoscaler. It grows on the mean of `window` samples, and shrinks on many more."""

    def __init__(self, most: int, window: int) -> None:
        self._most, self._window = most, window
        self._loads: deque[float] = deque(maxlen=SHRINK_WINDOWS * window)

    def forget(self) -> None:
        """Drops the load history, which says little once the number of workers changes."""
        self._loads.clear()

    def advise(self, load: float, workers: int, least: int) -> int:
        """The number of workers to have, within one of `workers`. `load` is their sum."""
        self._loads.append(load)
        recent = list(self._loads)[-self._window :]
        if len(recent) < self._window:
            return workers
        if fmean(recent) > GROW_ABOVE * max(workers, 1):
            return min(workers + 1, self._most)
        # The last prefill worker goes only when there was nothing at all for it to do.
        spare = max(fmean(self._loads), fmean(recent)) <= SHRINK_BELOW * (workers - 1)
        if len(self._loads) == self._loads.maxlen and spare:
            return max(workers - 1, least)
        return workers
