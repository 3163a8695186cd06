"""Copies many runs of bytes in one launch."""

import ctypes
from typing import NamedTuple

import numpy as np
import torch

# A short run is copied with the GIL held, since getting it back can take far longer than the copy.
_SHORT_BYTES = 256 << 10
_memmove_with_gil = ctypes.PYFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
)(("memmove", ctypes.CDLL(None)))


class Runs(NamedTuple):
    """Byte ranges to copy.

    int64 arrays of one length: where each run is read, where it is written, and its bytes.
    """

    sources: np.ndarray
    targets: np.ndarray
    sizes: np.ndarray

    @classmethod
    def packed(cls, sources: np.ndarray, sizes: np.ndarray) -> "Runs":
        """To a buffer, one after the other."""
        return cls(sources, sizes.cumsum() - sizes, sizes)

    def reversed(self) -> "Runs":
        return Runs(self.targets, self.sources, self.sizes)

    def cut(self, most_bytes: int) -> "Runs":
        """The same bytes in the same order, with no run longer than this."""
        pieces = -(-self.sizes // most_bytes)
        run = np.repeat(np.arange(len(pieces)), pieces)
        skipped = (np.arange(len(run)) - (pieces.cumsum() - pieces)[run]) * most_bytes
        sizes = np.minimum(self.sizes[run] - skipped, most_bytes)
        return Runs(self.sources[run] + skipped, self.targets[run] + skipped, sizes)


def copy_runs(runs: Runs, source: int, target: int, device: torch.device) -> None:
    """Copies byte ranges in one launch.

    `runs` count from the addresses `source` and `target`, and the caller has checked that they
    lie in memory that `device` can reach. A GPU's copy is queued on the current stream; it reaches
    pinned host memory and a peer's mapped memory too.
    """
    runs = Runs(runs.sources + source, runs.targets + target, runs.sizes)
    if device.type == "cpu":
        for start, place, size in zip(*(column.tolist() for column in runs), strict=True):
            (_memmove_with_gil if size < _SHORT_BYTES else ctypes.memmove)(place, start, size)
    elif len(runs.sizes):
        from disagg_kernels.copy import triton

        triton.copy_runs(runs, device)
