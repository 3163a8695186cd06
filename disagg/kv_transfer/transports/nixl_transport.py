"""The NIXL transport: one-sided reads by RDMA, or else by shared memory or TCP.

A read cannot be cancelled, so none lands in the KV cache. It lands in a staging buffer, and is
scattered from there only if its request still owns the pages.
"""

import logging
import queue
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from disagg.common.errors import ConfigError
from disagg.common.metrics import Transport
from disagg.kv_transfer import errors
from disagg.kv_transfer.copier import STAGING_BYTES, Copier, WriteGuard
from disagg.kv_transfer.errors import TransferError
from disagg.kv_transfer.transports.nixl_devices import Devices, choose_devices
from disagg.v1.worker_pb2 import Pool
from disagg_kernels.copy import Runs

if TYPE_CHECKING:
    from disagg.kv_transfer.transports.nixl_agent import Agent

log = logging.getLogger(__name__)

# Runs this close are read as one, with what lies between: another rank's heads, most often.
GAP_BYTES = 4096
RUN_BYTES = 1 << 20
CONNECT_SECONDS = 10.0
SHORTEST_SLEEP, LONGEST_SLEEP = 0.00005, 0.002  # between polls of a read


class NixlEnd:
    """A rank's use of NIXL: chooses its devices, and lets peers read its KV cache."""

    def __init__(self, transport: str, mutual_tls: bool, memory: Tensor) -> None:
        self._transport, self._mutual_tls, self._memory = transport, mutual_tls, memory
        self._agent: Agent | None = None

    def start(self, host: str, pool: Pool | None) -> Devices | None:
        """Adds NIXL to the `pool`'s description. Returns the devices, if the rank uses NIXL."""
        devices = choose_devices(self._transport, host, self._mutual_tls)
        if devices and pool and not pool.host_offset:  # a host cache lies outside the block
            try:
                from disagg.kv_transfer.transports.nixl_agent import Agent

                self._agent = Agent(devices, [self._memory], serves=True)
                pool.nixl.CopyFrom(self._agent.describe())
            except (ImportError, OSError) as error:
                if self._transport == "nixl":
                    raise ConfigError(f"--kv-transport nixl: {error}") from None
                log.warning("the KV cache will leave over gRPC, since NIXL failed: %s", error)
        return devices

    def stop(self) -> None:
        if self._agent:
            self._agent.close()


class NixlSource:
    """A peer's KV cache, read through an agent of its own: closing that ends the reads of a lost
    peer, and disturbs no other's. Raises OSError or TransferError if it cannot be read."""

    transport: Transport = "nixl"
    lanes, by_layer = 3, True  # so that one read is on the wire while others are scattered

    def __init__(self, pool: Pool, devices: Devices, copier: Copier) -> None:
        from disagg.kv_transfer.transports.nixl_agent import Agent

        buffers = [copier.staging() for _ in range(self.lanes)]
        self._agent, self.broken = Agent(devices, buffers, serves=False), False
        self.threads = ThreadPoolExecutor(self.lanes, "nixl")
        self._free: queue.SimpleQueue[Tensor] = queue.SimpleQueue()
        for buffer in buffers:
            self._free.put(buffer)
        try:
            self._agent.connect(pool.nixl)
            self._read(np.array([0]), np.array([len(pool.id)]), buffers[0], CONNECT_SECONDS)
            if buffers[0][: len(pool.id)].numpy().tobytes() != pool.id:
                raise OSError("the metadata led to other memory")
        except BaseException:
            self.close()
            raise

    def split(self, runs: Runs) -> list[Runs]:
        """Divides byte ranges into reads that fit a staging buffer, with their gaps."""
        runs = runs.cut(RUN_BYTES)
        staged = runs.sizes + _gaps(runs).clip(0)
        read = (staged.cumsum() - staged) // (STAGING_BYTES - RUN_BYTES - GAP_BYTES)
        cuts = np.flatnonzero(np.diff(read)) + 1
        return [Runs(*share) for share in zip(*(np.split(x, cuts) for x in runs), strict=True)]

    def begin(self, runs: Runs, guard: WriteGuard) -> Callable[[], None]:
        return partial(self.copy, runs, guard)

    def copy(self, runs: Runs, guard: WriteGuard) -> None:
        gaps = _gaps(runs)
        staged, firsts = runs.sizes + gaps.clip(0), np.flatnonzero(gaps < 0)
        buffer = self._free.get()
        try:
            sizes = np.add.reduceat(staged, firsts)
            self._read(runs.sources[firsts], sizes, buffer, errors.STALL_SECONDS)
            places = staged.cumsum() - runs.sizes
            guard.write(Runs(places, runs.targets, runs.sizes), buffer.data_ptr())
        finally:
            self._free.put(buffer)

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self._agent.close()

    def _read(self, offsets: np.ndarray, sizes: np.ndarray, into: Tensor, seconds: float) -> None:
        """However it ends, nothing more arrives in the buffer."""
        began = time.monotonic()
        try:
            read = self._agent.start_read(offsets, sizes, into)
            while not self._agent.poll(read):
                if (waited := time.monotonic() - began) > seconds:
                    raise TimeoutError
                time.sleep(min(max(waited / 50, SHORTEST_SLEEP), LONGEST_SLEEP))
        except OSError as error:
            self.broken = True
            self._agent.close()
            if isinstance(error, TimeoutError):
                raise TransferError("stalled", "a read of the sender's pool never ended") from None
            raise TransferError("unreachable", str(error)) from None


def _gaps(runs: Runs) -> np.ndarray:
    """The bytes between each run and the one before, or -1 if the two are read apart."""
    gaps = runs.sources[1:] - (runs.sources + runs.sizes)[:-1]
    return np.concatenate([[-1], np.where((gaps >= 0) & (gaps <= GAP_BYTES), gaps, -1)])
