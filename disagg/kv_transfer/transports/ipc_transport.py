"""The IPC transport within one host: the receiver maps the sender's KV cache, and copies from it.

A CPU's pool is a memory file, which has no name to leave behind. A GPU's is mapped by CUDA IPC.
"""

import contextlib
import logging
import mmap
import os
import secrets
import sys
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from disagg.common.memory_file import memory_file
from disagg.common.metrics import Transport
from disagg.kv_cache.pools import CachePools, private_memory
from disagg.kv_transfer.copier import Copier, WriteGuard
from disagg.v1.worker_pb2 import MemoryFile, Pool
from disagg_kernels.copy import Runs

log = logging.getLogger(__name__)

# Most copies on a GPU end within this, which is less than it takes to wake a thread and hear back.
POLL_SECONDS = 0.0003


def boot_id() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


class Export:
    """Makes the sender's KV cache readable by peers: over gRPC, and by IPC if `mappable`."""

    def __init__(self, mappable: bool, for_nixl: bool = False) -> None:
        self.pool, self._mappable = Pool(id=secrets.token_bytes(16)), mappable
        self._for_nixl = for_nixl  # RDMA too needs GPU memory that is one plain allocation

    def allocate(self, nbytes: int, device: torch.device) -> Tensor:
        if device.type == "cuda" and (self._mappable or self._for_nixl) and not torch.version.hip:
            with contextlib.suppress(ImportError):  # `describe` warns
                from disagg.kv_transfer.transports import cuda_ipc

                return cuda_ipc.exportable_memory(nbytes, device)
        if device.type != "cpu" or not self._mappable or sys.platform != "linux":
            return private_memory(nbytes, device)
        descriptor = memory_file(_file_name(self.pool))
        os.ftruncate(descriptor, nbytes)
        memory = mmap.mmap(descriptor, nbytes)
        weakref.finalize(memory, os.close, descriptor)
        self.pool.file.CopyFrom(MemoryFile(pid=os.getpid(), descriptor=descriptor))
        return torch.frombuffer(memory, dtype=torch.uint8)

    def describe(self, cache: CachePools, shard: int = 0) -> None:
        """Fills in `pool`, except its address, for a cache that came from `allocate`."""
        pool = self.pool
        pool.pages, pool.states, pool.boot_id = cache.map.pages, cache.map.states, boot_id()
        pool.shard, pool.shards = shard, cache.layout.ranks
        pool.first_layer, pool.end_layer = cache.layout.layers.start, cache.layout.layers.stop
        if on_host := cache.layout.on_host:
            pool.host_offset = cache.map.host_range.start
            pool.host_part = cache.layout.parts.index(on_host)
        cache.memory[: len(pool.id)] = torch.tensor(list(pool.id), dtype=torch.uint8)
        if cache.device.type == "cuda" and self._mappable:
            try:
                from disagg.kv_transfer.transports import cuda_ipc

                pool.cuda.CopyFrom(cuda_ipc.export(cache.memory))
            except (ImportError, OSError) as error:
                log.warning("no CUDA IPC, so the cache will leave over gRPC: %s", error)


class IpcSource:
    """A peer's KV cache, mapped into this process. Raises OSError if it cannot be."""

    lanes, by_layer, broken = 1, False, False

    def __init__(self, pool: Pool, nbytes: int, copier: Copier) -> None:
        kind = pool.WhichOneof("handle")
        if kind != {"cpu": "file", "cuda": "cuda"}[copier.cache.device.type]:
            raise OSError("the sender offers no memory that this device can map")
        self.transport: Transport = "shm" if kind == "file" else "cuda_ipc"
        if kind == "file":
            self._address, self._unmap = _map_file(pool, nbytes)
        else:
            from disagg.kv_transfer.transports import cuda_ipc

            self._address, self._unmap = cuda_ipc.map_peer(pool.cuda, nbytes)
        if copier.gather(np.array([0]), np.array([16]), self._address).tobytes() != pool.id:
            self._unmap()
            raise OSError("the handle led to other memory")
        self.threads = ThreadPoolExecutor(2, "mapped")

    def split(self, runs: Runs) -> list[Runs]:
        return [runs]

    def begin(self, runs: Runs, guard: WriteGuard) -> Callable[[], None] | None:
        if self.transport == "shm":
            return partial(self.copy, runs, guard)
        ended, until = guard.launch(runs, self._address), time.perf_counter() + POLL_SECONDS
        while not ended.query():
            if time.perf_counter() > until:
                return ended.synchronize
        return None

    def copy(self, runs: Runs, guard: WriteGuard) -> None:
        guard.write(runs, self._address)

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self._unmap()


def _file_name(pool: Pool) -> str:
    return f"disagg-{pool.id.hex()}"


def _map_file(pool: Pool, nbytes: int) -> tuple[int, Callable[[], None]]:
    path = f"/proc/{pool.file.pid}/fd/{pool.file.descriptor}"
    if not os.readlink(path).startswith(f"/memfd:{_file_name(pool)}"):  # in another container
        raise OSError(f"{path} is not the sender's pool")
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size < nbytes:
            raise OSError(f"{path} is smaller than the sender's pool")
        memory = mmap.mmap(file.fileno(), nbytes, prot=mmap.PROT_READ)
    return np.frombuffer(memory, np.uint8).ctypes.data, memory.close
