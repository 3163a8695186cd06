"""NIXL by RDMA or shared memory: one-sided reads, in which the sender takes no part."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from disagg.common.metrics import Transport
from disagg.kv_transfer import errors
from disagg.kv_transfer.copier import STAGING_BYTES, Copier, WriteGuard
from disagg.kv_transfer.transports.base import divide
from disagg.kv_transfer.transports.nixl_agent import CONNECT_SECONDS, LANES, RUN_BYTES, Agent
from disagg.kv_transfer.transports.nixl_devices import Devices
from disagg.v1.worker_pb2 import Pool
from disagg_kernels.copy import Runs

# Runs this close are read as one, with what lies between: another rank's heads, most often.
GAP_BYTES = 4096


class ReadSource:
    """A peer's KV cache, read through an agent of its own. Raises TransferError if it cannot be."""

    transport: Transport = "nixl"
    lanes, by_layer = LANES, True

    def __init__(self, pool: Pool, devices: Devices, copier: Copier) -> None:
        buffers = [copier.staging() for _ in range(LANES)]
        self._agent, self._pool = Agent(devices, buffers, passive=False), pool.nixl
        self._agent.connect(pool.nixl.metadata)
        with self._agent.buffer() as buffer:
            self._agent.read(pool.nixl, np.array([0]), np.array([16]), buffer, CONNECT_SECONDS)
            self._agent.expect(buffer, pool.id)
        self.threads = ThreadPoolExecutor(LANES, "nixl")

    @property
    def broken(self) -> bool:
        return self._agent.closed

    def split(self, runs: Runs) -> list[Runs]:
        """Divides byte ranges into reads that fit a staging buffer, with their gaps."""
        runs = runs.cut(RUN_BYTES)
        staged = runs.sizes + _gaps(runs).clip(0)
        return divide(runs, staged, STAGING_BYTES - RUN_BYTES - GAP_BYTES)

    def begin(self, runs: Runs, guard: WriteGuard) -> Callable[[], None]:
        return partial(self.copy, runs, guard)

    def copy(self, runs: Runs, guard: WriteGuard) -> None:
        gaps = _gaps(runs)
        staged, firsts = runs.sizes + gaps.clip(0), np.flatnonzero(gaps < 0)
        offsets, sizes = runs.sources[firsts], np.add.reduceat(staged, firsts)
        with self._agent.buffer() as buffer:
            self._agent.read(self._pool, offsets, sizes, buffer, errors.STALL_SECONDS)
            places = staged.cumsum() - runs.sizes
            guard.write(Runs(places, runs.targets, runs.sizes), buffer.data_ptr())

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self._agent.close()


def _gaps(runs: Runs) -> np.ndarray:
    """The bytes between each run and the one before, or -1 if the two are read apart."""
    gaps = runs.sources[1:] - (runs.sources + runs.sizes)[:-1]
    return np.concatenate([[-1], np.where((gaps >= 0) & (gaps <= GAP_BYTES), gaps, -1)])
