"""Copies into and out of the pools, beside the engine's steps: on a GPU, on a stream of its own."""

import asyncio
import threading
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from disagg.kv_cache.pools import CachePools
from disagg_kernels.copy import Runs, copy_runs

STAGING_BYTES = 8 << 20


class Copier:
    """For any thread. A copy has ended when its method returns, unless that gives an event."""

    def __init__(self, cache: CachePools) -> None:
        self.cache, self._base = cache, cache.memory.data_ptr()
        self._stream = torch.cuda.Stream(priority=-1) if cache.device.type == "cuda" else None
        self.gather(np.array([0]), np.array([16]))  # compiles the kernel

    def staging(self) -> Tensor:
        """Host memory that the device can reach. PyTorch keeps it for the next caller."""
        return torch.empty(STAGING_BYTES, dtype=torch.uint8, pin_memory=self._stream is not None)

    def gather(self, offsets: np.ndarray, sizes: np.ndarray, base: int | None = None) -> np.ndarray:
        """These runs of the pools, or of the memory at `base`, one after the other."""
        staged = self.staging()
        runs = Runs.packed(offsets, sizes)
        self._copy(runs, self._base if base is None else base, staged.data_ptr())
        return staged.numpy()[: sizes.sum()]

    def scatter(self, runs: Runs, source: int) -> None:
        self._copy(runs, source, self._base)

    def launch_scatter(self, runs: Runs, source: int) -> torch.cuda.Event:
        return self._launch(runs, source, self._base)

    def _copy(self, runs: Runs, source: int, target: int) -> None:
        if self._stream is None:
            copy_runs(runs, source, target, self.cache.device)
        else:
            self._launch(runs, source, target).synchronize()

    def _launch(self, runs: Runs, source: int, target: int) -> torch.cuda.Event:
        assert self._stream
        with torch.cuda.stream(self._stream):
            copy_runs(runs, source, target, self.cache.device)
        return self._stream.record_event()


class WriteGuard:
    """One KV transfer's right to write to the pools. A copy that comes after `close` does nothing,
    so a late frame cannot reach a page that has changed hands."""

    def __init__(self, copier: Copier) -> None:
        self.copier, self.open = copier, True
        self._lock, self._running = threading.Lock(), 0
        self._launched: torch.cuda.Event | None = None  # the latest, which ends last

    def launch(self, runs: Runs, source: int) -> torch.cuda.Event:
        """On a GPU, and only from the thread that closes it."""
        assert self.open
        self._launched = self.copier.launch_scatter(runs, source)
        return self._launched

    def write(self, runs: Runs, source: int) -> None:
        with self._lock:
            if not self.open:
                return
            self._running += 1
        try:
            self.copier.scatter(runs, source)
        finally:
            with self._lock:
                self._running -= 1

    async def close(self) -> None:
        """Waits for the copies that are running."""
        with self._lock:
            self.open = False
        launched = self._launched
        await despite_cancellation(lambda: not self._running and (not launched or launched.query()))


async def despite_cancellation(condition: Callable[[], bool]) -> None:
    """Waits until it holds. A cancellation meanwhile takes effect only then."""
    cancelled = None
    while not condition():
        try:
            await asyncio.sleep(0.001)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
