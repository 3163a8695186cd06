"""How many workers a role should have: by queued prompt tokens, or by cache use."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean

from disagg.v1.worker_pb2 import WorkerStatus

# A worker's load is 1 when its cache is full, or when this many chunks of prompts wait for it.
CHUNKS_AT_FULL_LOAD = 2
GROW_ABOVE = 0.8
SHRINK_BELOW = 0.5  # what each would carry with one fewer, so that it does not grow again at once
SHRINK_WINDOWS = 6


def prefill_load(statuses: Sequence[WorkerStatus], chunk_size: int) -> float:
    return sum(s.queued_tokens for s in statuses) / (CHUNKS_AT_FULL_LOAD * chunk_size)


def decode_load(statuses: Sequence[WorkerStatus]) -> float:
    """A worker with a queue is full, though its last few pages may be free."""
    return sum(
        1.0 if s.requests_waiting else max(s.pages_in_use / s.pages, s.slots_in_use / s.slots)
        for s in statuses
    )


class Autoscaler:
    """For one role. It grows on the mean of `window` samples, and shrinks on that of many more."""

    def __init__(self, most: int, window: int) -> None:
        self._most, self._window = most, window
        self._loads: deque[float] = deque(maxlen=SHRINK_WINDOWS * window)

    def forget(self) -> None:
        """The pool is changing, so its past load says little."""
        self._loads.clear()

    def advise(self, load: float, workers: int, least: int) -> int:
        """`load` is the sum over the pool. The answer is within one of `workers`."""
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
