"""Copies into and out of the KV cache beside the engine's steps, on a CUDA stream of its own."""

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
    """Gathers and scatters, from any thread. A method blocks unless it returns an event."""

    def __init__(self, cache: CachePools) -> None:
        self.cache, self._base = cache, cache.memory.data_ptr()
        self._stream = torch.cuda.Stream(priority=-1) if cache.device.type == "cuda" else None
        self.gather(np.array([0]), np.array([16]))  # compiles the kernel

    @property
    def reaches_any_memory(self) -> bool:
        """A CPU does. Of the host's memory, a GPU reaches only what is pinned."""
        return self._stream is None

    def staging(self) -> Tensor:
        """A pinned staging buffer, from PyTorch's caching allocator."""
        return torch.empty(STAGING_BYTES, dtype=torch.uint8, pin_memory=self._stream is not None)

    def gather(self, offsets: np.ndarray, sizes: np.ndarray, base: int | None = None) -> np.ndarray:
        """Packs these byte ranges of the KV cache, or of the memory at `base`, into host memory."""
        staged = self.staging()
        runs = Runs.packed(offsets, sizes)
        self._copy(runs, self._base if base is None else base, staged.data_ptr())
        return staged.numpy()[: sizes.sum()]

    def gather_into(self, runs: Runs, target: int) -> None:
        self._copy(runs, self._base, target)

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
    """One KV transfer's permission to write to the cache. A copy after `close` does nothing, so a
    late frame cannot reach a page that has been reallocated."""

    def __init__(self, copier: Copier) -> None:
        self.copier, self.open = copier, True
        self._lock, self._running = threading.Lock(), 0
        self._launched: torch.cuda.Event | None = None  # the latest, which ends last

    def launch(self, runs: Runs, source: int) -> torch.cuda.Event:
        """Launches a copy on a GPU. Call it only from the thread that closes the guard."""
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
        """Refuses further copies, and waits for the running ones."""
        with self._lock:
            self.open = False
        launched = self._launched
        await despite_cancellation(lambda: not self._running and (not launched or launched.query()))


async def despite_cancellation(condition: Callable[[], bool]) -> None:
    """Waits until `condition` holds. A cancellation takes effect only then."""
    cancelled = None
    while not condition():
        try:
            await asyncio.sleep(0.001)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
