"""Forms the process groups of one worker's ranks: NCCL on GPUs, and gloo on CPUs."""

import json
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist

from disagg.common.errors import DisaggError, one_line
from disagg.common.layout import Layout
from disagg.common.memory_file import memory_file
from disagg.distributed import checks
from disagg.distributed.collectives import Axis
from disagg.distributed.links import connect_star, listen_on
from disagg.distributed.lockstep import Lockstep
from disagg.distributed.symmetric_memory import SymmetricSum
from disagg.distributed.tensor_parallel import Ranks

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1", "::1"
_POLL_SECONDS = 0.01


class Rendezvous(NamedTuple):
    """One rank's number, and the store through which it finds the others."""

    rank: int
    layout: Layout
    host: str  # its own address
    store_address: str  # a file, or rank 0's address and port
    timeout: float  # for any wait on another rank
    descriptor: int | None = None  # rank 0's, of that file or listening on that port

    @classmethod
    def first(cls, layout: Layout, host: str, timeout: float) -> "Rendezvous":
        """Rank 0's. A TCP store does DNS lookups, so a local run uses a memory file."""
        if host in _LOOPBACK:
            descriptor = memory_file("disagg-ranks")
            return cls(0, layout, host, f"/proc/{os.getpid()}/fd/{descriptor}", timeout, descriptor)
        listener = listen_on(host)  # left to itself, the store would listen on every interface
        address = f"{host}:{listener.getsockname()[1]}"
        return cls(0, layout, host, address, timeout, listener.detach())

    def store(self) -> dist.Store:
        timeout = timedelta(seconds=self.timeout)
        if self.store_address.startswith("/"):
            store = dist.FileStore(self.store_address)
            store.set_timeout(timeout)
            return store
        host, _, port = self.store_address.rpartition(":")
        return dist.TCPStore(
            host, int(port), None, not self.rank, timeout, master_listen_fd=self.descriptor
        )


class ProcessGroup:
    """All ranks of a worker. The constructor waits for them, and checks their collectives.

    `ranks` has the collectives on the device. `links` join each data-parallel group's driver to its
    other ranks, and `lockstep` joins the drivers. The methods are collectives between the hosts.
    """

    def __init__(self, rendezvous: Rendezvous, device: torch.device) -> None:
        self.rank, self.layout = rank, layout = rendezvous.rank, rendezvous.layout
        self.size, self.is_driver = layout.ranks, rank % layout.group_ranks == 0
        self._rendezvous, self._device, self._store = rendezvous, device, rendezvous.store()
        self._barriers, self._progress_at = 0, 0.0
        self._barrier()
        self._hosts = self._axis("hosts", range(self.size), torch.device("cpu"))
        self._nodes = self.all_gather_text(rendezvous.host)
        self._shares_gpus = device.type == "cuda" and self._prepare_nccl()

        self.ranks = Ranks.of(layout, rank, self._checked_axis)
        self.own_group = range(self.size)[rank - rank % layout.group_ranks :][: layout.group_ranks]
        self.links = self._star(self.own_group)
        self.lockstep: Lockstep | None = None
        if layout.data > 1:
            drivers = range(0, self.size, layout.group_ranks)
            links = self._star(drivers if self.is_driver else [rank])
            if self.is_driver:
                self.lockstep = Lockstep(self._axis("drivers", drivers, torch.device("cpu")), links)

    def report_progress(self) -> None:
        """Shows that this rank is still loading, so that the others go on waiting for it."""
        if (now := time.monotonic()) > self._progress_at + min(1, self._rendezvous.timeout / 4):
            self._progress_at = now
            self._store.add(f"progress {self.rank}", 1)

    def all_gather_text(self, text: str) -> list[str]:
        """Every rank's text, in rank order."""
        self._barrier()
        data = torch.from_numpy(np.frombuffer(text.encode(), np.uint8).copy())
        lengths = self._hosts.all_gather(torch.tensor([len(data)])).tolist()
        padded = torch.zeros(1, max(lengths) + 1, dtype=torch.uint8)
        padded[0, : len(data)] = data
        rows = self._hosts.all_gather(padded).numpy()
        return [row[:n].tobytes().decode() for row, n in zip(rows, lengths, strict=True)]

    def minimum(self, values: Sequence[int]) -> list[int]:
        """Of each value, over the ranks."""
        rows = map(json.loads, self.all_gather_text(json.dumps(list(values))))
        return list(map(min, zip(*rows, strict=True)))

    def _barrier(self) -> None:
        """Waits for every rank, for as long as those that are missing show progress."""
        self._barriers += 1
        name, timeout, store = f"barrier {self._barriers}", self._rendezvous.timeout, self._store
        store.set(f"{name} {self.rank}", "")
        for rank in range(self.size):
            progress, deadline = store.add(f"progress {rank}", 0), time.monotonic() + timeout
            while not store.check([f"{name} {rank}"]):
                if time.monotonic() > deadline:
                    if progress == (progress := store.add(f"progress {rank}", 0)):
                        raise DisaggError(
                            f"rank {rank} has made no progress for {timeout:g} s while the worker "
                            "starts (--step-timeout-seconds)"
                        )
                    deadline += timeout
                time.sleep(_POLL_SECONDS)

    def _prepare_nccl(self) -> bool:
        """Returns whether ranks share a GPU. NCCL allows that only if it takes them for hosts."""
        gpus = self.all_gather_text(str(torch.cuda.get_device_properties().uuid))
        if self._rendezvous.host in _LOOPBACK:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if shared := len(set(gpus)) < self.size:
            os.environ["NCCL_HOSTID"] = f"{self._rendezvous.host} rank {self.rank}"
            os.environ["NCCL_IB_DISABLE"] = "1"
        return shared

    def _star(self, members: Sequence[int]) -> list[Any]:
        host, timeout = self._rendezvous.host, self._rendezvous.timeout
        return connect_star(self.rank, members, host, self.all_gather_text, timeout)

    def _checked_axis(self, name: str, members: Sequence[int]) -> Axis:
        if len(members) == 1:
            return Axis()
        axis, nodes = self._axis(name, members, self._device), {self._nodes[n] for n in members}
        checks.check_collectives(name, axis, self._device)
        path = "gloo" if self._device.type == "cpu" else "NCCL"
        path += " through sockets, as ranks share a GPU" * self._shares_gpus
        path += f" across {len(nodes)} nodes" if len(nodes) > 1 else " within a node"
        path += f", {checks.bandwidth(axis, self._device) / 1e9:.3g} GB/s"
        if name == "tensor" and self._device.type == "cuda":
            axis, note = self._with_symmetric_memory(axis, len(nodes) == 1)
            path += note
        if not self.rank:
            log.info("%s-parallel collectives of %d ranks are right: %s", name, axis.size, path)
        return axis

    def _with_symmetric_memory(self, axis: Axis, on_one_node: bool) -> tuple[Axis, str]:
        """Uses it if every rank of the worker can, and finds it faster."""
        assert axis.group
        symmetric, reason = axis, "" if on_one_node else "the ranks span nodes"
        try:
            if on_one_node:
                symmetric = replace(axis, small_sum=SymmetricSum(axis.group))
        except (RuntimeError, ImportError) as error:
            reason = one_line(error)[:200]
        if reason := max(self.all_gather_text(reason)):
            return axis, f"; no symmetric memory: {reason}"
        checks.check_collectives("tensor", symmetric, self._device)
        x = torch.zeros(4, 4096, dtype=torch.bfloat16, device=self._device)
        ours, nccl = (checks.seconds_of(each.sum, x, 10) for each in (symmetric, axis))
        times = f"a small all-reduce takes {ours * 1e6:.0f} us, and {nccl * 1e6:.0f} us by NCCL"
        if self.minimum([int(prefers_symmetric(ours, nccl))])[0]:
            return symmetric, f"; symmetric memory is used: {times}"
        return axis, f"; symmetric memory is not used: {times}"

    def _axis(self, name: str, members: Sequence[int], device: torch.device) -> Axis:
        rank, size, name = members.index(self.rank), len(members), f"{name} {min(members)}"
        store = dist.PrefixStore(name, self._store)
        group, kinds = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType
        make, kind = (_nccl, kinds.NCCL) if device.type == "cuda" else (_gloo, kinds.GLOO)
        group._set_default_backend(kind)
        group._register_backend(device, kind, make(self._rendezvous, store, rank, size))
        if device.type == "cuda":  # symmetric memory finds a group by its name
            group._set_group_name(label := cast(Any, name))
            torch._C._distributed_c10d._register_process_group(label, group)
        return Axis(rank, size, group)


def prefers_symmetric(symmetric_seconds: float, nccl_seconds: float) -> bool:
    """Both times include a launch from Python, which a CUDA graph spares, so a near tie wins."""
    return symmetric_seconds < 1.5 * nccl_seconds


def _gloo(rendezvous: Rendezvous, store: dist.Store, rank: int, size: int) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=rendezvous.host)]
    options._timeout = timedelta(seconds=rendezvous.timeout)
    return dist.ProcessGroupGloo(store, rank, size, options)


def _nccl(rendezvous: Rendezvous, store: dist.Store, rank: int, size: int) -> Any:
    """It is RCCL on ROCm. Its watchdog ends a process whose collective times out."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=rendezvous.timeout)
    return dist.ProcessGroupNCCL(store, rank, size, options)
