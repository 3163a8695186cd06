"""The process group of one worker's ranks, on torch.distributed."""

import logging
import os
import socket
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from disagg.common.memory_file import memory_file
from disagg.distributed.tensor_parallel import Ranks

log = logging.getLogger(__name__)

# A worker rank waits in a collective while there is no work. A lost rank is noticed by gRPC.
_FOREVER = timedelta(days=3650)


class Rendezvous(NamedTuple):
    """One rank's number, and the store through which it finds the others."""

    rank: int
    size: int
    host: str  # its own address
    store_address: str  # a file, or rank 0's address and port
    descriptor: int | None = None  # rank 0's, of that file or listening on that port

    @classmethod
    def first(cls, size: int, host: str) -> "Rendezvous":
        """The driver rank's. A TCP store does DNS lookups, so a local run uses a memory file."""
        if host in ("127.0.0.1", "::1"):
            descriptor = memory_file("disagg-ranks")
            return cls(0, size, host, f"/proc/{os.getpid()}/fd/{descriptor}", descriptor)
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        return cls(0, size, host, f"{host}:{listener.getsockname()[1]}", listener.detach())

    def store(self) -> dist.Store:
        if self.store_address.startswith("/"):
            store = dist.FileStore(self.store_address)
            store.set_timeout(_FOREVER)
            return store
        host, _, port = self.store_address.rpartition(":")
        return dist.TCPStore(
            host, int(port), None, not self.rank, _FOREVER, master_listen_fd=self.descriptor
        )


class ProcessGroup:
    """A worker's ranks; the constructor waits for all of them. `ranks` has the device collectives.
    The methods pass integers between hosts, and every rank must call them in the same order."""

    def __init__(self, rendezvous: Rendezvous, device: torch.device) -> None:
        self.rank, self.size = rendezvous.rank, rendezvous.size
        store = rendezvous.store()
        self._hosts = _gloo(dist.PrefixStore("hosts", store), rendezvous)
        self.capturable = device.type == "cuda" and self._have_a_gpu_each(store)
        devices = (_nccl if self.capturable else _gloo)(
            dist.PrefixStore("devices", store), rendezvous
        )
        self.ranks = Ranks(rendezvous.rank, rendezvous.size, devices)

    def minimum(self, value: int) -> int:
        tensor = torch.tensor([value])
        dist.all_reduce(tensor, dist.ReduceOp.MIN, self._hosts)
        return int(tensor)

    def all_gather_text(self, text: str) -> list[str]:
        """Every rank's text, in rank order."""
        data = torch.from_numpy(np.frombuffer(text.encode(), np.uint8).copy())
        lengths = [torch.tensor([0]) for _ in range(self.size)]
        dist.all_gather(lengths, torch.tensor([len(data)]), self._hosts)
        padded = torch.zeros(max(map(int, lengths)) + 1, dtype=torch.uint8)
        padded[: len(data)] = data
        rows = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(rows, padded, self._hosts)
        return [row[:n].numpy().tobytes().decode() for row, n in zip(rows, lengths, strict=True)]

    def send(self, message: np.ndarray) -> None:
        """Broadcasts int32s from the driver rank, which the others `receive`."""
        self._hosts.broadcast(torch.tensor([len(message)]), 0).wait()
        self._hosts.broadcast(torch.from_numpy(message), 0).wait()

    def receive(self) -> np.ndarray:
        self._hosts.broadcast(length := torch.tensor([0]), 0).wait()
        self._hosts.broadcast(message := torch.empty(int(length), dtype=torch.int32), 0).wait()
        return message.numpy()

    def _have_a_gpu_each(self, store: dist.Store) -> bool:
        store.set(f"gpu {self.rank}", str(torch.cuda.get_device_properties().uuid))
        distinct = len({store.get(f"gpu {rank}") for rank in range(self.size)}) == self.size
        if not distinct and not self.rank:
            log.warning("ranks share a GPU, which NCCL forbids; gloo joins them, far more slowly")
        return distinct


def _gloo(store: dist.Store, rendezvous: Rendezvous) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=rendezvous.host)]
    options._timeout = _FOREVER
    return dist.ProcessGroupGloo(store, rendezvous.rank, rendezvous.size, options)


def _nccl(store: dist.Store, rendezvous: Rendezvous) -> Any:
    """An NCCL process group, which is RCCL on ROCm."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _FOREVER
    return dist.ProcessGroupNCCL(store, rendezvous.rank, rendezvous.size, options)
