"""Copies pages and states between the cache pools and arrays in ordinary host memory.

On the host a unit is one row: each part's layers, in the layout's order. A piece of a copy is
packed on the device, crosses the bus by DMA, and is copied from a pinned buffer to its rows. So no
multiprocessor waits for the bus, and only that buffer is pinned.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch

from disagg.kv_cache.moves import Kind
from disagg.kv_cache.pools import CachePools
from disagg_kernels.copy import Runs, copy_runs

PIECE_BYTES = 32 << 20  # each takes the GIL from the engine's thread a dozen times


class Piece(NamedTuple):
    """Bytes `start` to `stop` of some units: all of several, or a range of one."""

    kind: Kind
    device: Sequence[int]
    host: Sequence[int]
    start: int
    stop: int


def pieces(kind: Kind, device: Sequence[int], host: Sequence[int], size: int) -> Iterator[Piece]:
    """Divides a copy of units of `size` bytes."""
    step = units_a_piece(size)
    for first in range(0, len(device), step):
        for start in range(0, size, PIECE_BYTES):
            units = device[first : first + step], host[first : first + step]
            yield Piece(kind, *units, start, min(start + PIECE_BYTES, size))


def units_a_piece(size: int) -> int:
    return max(PIECE_BYTES // max(size, 1), 1)


class _Segments(NamedTuple):
    """Each layer of each part of a unit: where it lies for unit 0, and in a host row."""

    in_pools: np.ndarray
    in_row: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, cache: CachePools, kind: Kind) -> "_Segments":
        starts, sizes = cache.map.segments(paged=kind is Kind.PAGE)
        return cls(starts, sizes.cumsum() - sizes, sizes)


class Lane:
    """A CUDA stream and its buffers, for one thread at a time. Its methods block."""

    def __init__(self, cache: CachePools) -> None:
        self._cache, on_gpu = cache, cache.memory.is_cuda
        self._segments = [_Segments.of(cache, kind) for kind in Kind]
        self._stream = torch.cuda.Stream() if on_gpu else None
        self._packed = torch.empty(PIECE_BYTES, dtype=torch.uint8, device=cache.device)
        self._staged = self._packed
        if on_gpu:
            self._staged = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=True)

    def offload(self, piece: Piece, rows: np.ndarray) -> None:
        staged, pools = self._view(piece), self._cache.memory.data_ptr()
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            copy_runs(self._runs(piece), pools, self._packed.data_ptr(), self._cache.device)
            if self._stream:
                self._staged[: staged.size].copy_(self._packed[: staged.size], non_blocking=True)
                self._stream.synchronize()
        rows[list(piece.host), piece.start : piece.stop] = staged

    def load(self, piece: Piece, rows: np.ndarray) -> None:
        staged, pools = self._view(piece), self._cache.memory.data_ptr()
        if len(piece.host) == 1:
            staged[0] = rows[piece.host[0], piece.start : piece.stop]
        else:
            np.take(rows, piece.host, axis=0, out=staged, mode="clip")  # "raise" would buffer it
        runs = self._runs(piece).reversed()
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            if self._stream:
                self._packed[: staged.size].copy_(self._staged[: staged.size], non_blocking=True)
            copy_runs(runs, self._packed.data_ptr(), pools, self._cache.device)
            if self._stream:
                self._stream.synchronize()

    def _view(self, piece: Piece) -> np.ndarray:
        """The pinned buffer as [units, bytes]."""
        shape = len(piece.device), piece.stop - piece.start
        return self._staged.numpy()[: shape[0] * shape[1]].reshape(shape)

    def _runs(self, piece: Piece) -> Runs:
        """From the pools to the packed buffer."""
        in_pools, in_row, sizes = self._segments[piece.kind]
        first, end = (x.clip(piece.start, piece.stop) for x in (in_row, in_row + sizes))
        units, inside = np.array(piece.device, np.int64)[:, None], end > first
        sources = in_pools + units * sizes + (first - in_row)
        targets = np.arange(len(units))[:, None] * (piece.stop - piece.start) + first - piece.start
        columns = np.broadcast_arrays(sources, targets, end - first)
        return Runs(*(column[:, inside].ravel() for column in columns))
