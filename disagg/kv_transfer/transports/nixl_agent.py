"""A NIXL agent on its UCX backend. It needs the `nixl` package; failures are OSErrors.

This uses NIXL's bindings directly, since its Python wrapper makes the progress thread spin.
"""

import os
import secrets
import threading
from collections.abc import Sequence
from typing import Any

import nixl
import numpy as np
import torch
from torch import Tensor

from disagg.kv_transfer.transports.nixl_devices import Devices
from disagg.v1.worker_pb2 import NixlMemory

_IDLE_MICROSECONDS = 20_000  # the progress thread's longest sleep; a request wakes it
_UCX_SETTINGS = (
    "TCP_CONN_NB=y",  # or dialling a host that is cut off blocks for minutes
    "TCP_TX_SEG_SIZE=256k",
    "TCP_RX_SEG_SIZE=256k",
    # UCX allocates its buffers by the hundred, which suits only its own 8 KiB segments.
    "TCP_TX_BUFS_GROW=2",
    "TCP_RX_BUFS_GROW=2",
)


class Agent:
    """Registers `memory`. Peers can read it if the agent `serves`; otherwise reads land in it.

    NIXL cannot cancel a read: one that is released goes on writing. Only `close` stops it.
    """

    def __init__(self, devices: Devices, memory: Sequence[Tensor], serves: bool) -> None:
        self._memory, self._lock = memory, threading.Lock()
        self._reads: set[int] = set()
        self._agent: Any = None
        # NIXL's own parameter for this takes no network interface.
        os.environ["UCX_NET_DEVICES"] = ",".join(devices.names)
        if memory[0].is_cuda:
            torch.cuda.current_stream(memory[0].device).query()  # gives this thread the context
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = serves, _IDLE_MICROSECONDS
        config.useListenThread = False  # it would give the metadata to anyone who asks
        settings = *_UCX_SETTINGS, f"TCP_AF_PRIO={'inet6' if devices.ipv6 else 'inet'}"
        options = {"engine_config": ",".join(settings)}
        regions = [(m.data_ptr(), m.nbytes, 0, "") for m in memory]
        self._agent = nixl.nixlAgent(secrets.token_hex(16), config)
        self._call("createBackend", "UCX", options)
        self._call("registerMem", nixl.nixlRegDList(_segment(memory[0].is_cuda), regions), [])

    def describe(self) -> NixlMemory:
        """All that a peer needs to read the memory, so it must be kept from anyone else."""
        (memory,) = self._memory
        metadata = self._call("getLocalMD")
        return NixlMemory(metadata=metadata, address=memory.data_ptr(), on_gpu=memory.is_cuda)

    def connect(self, peer: NixlMemory) -> None:
        """Names the one peer that this agent reads."""
        self._peer, self._peer_name = peer, self._call("loadRemoteMD", peer.metadata)

    def start_read(self, offsets: np.ndarray, sizes: np.ndarray, into: Tensor) -> int:
        """Starts to pack these byte ranges of the peer's memory `into` ours."""
        here = _descriptors(into.data_ptr() + sizes.cumsum() - sizes, sizes, into.is_cuda)
        there = _descriptors(self._peer.address + offsets, sizes, self._peer.on_gpu)
        with self._lock:
            read = self._call("createXferReq", nixl.NIXL_READ, here, there, self._peer_name, "", [])
            self._reads.add(read)
            self._call("postXferReq", read, "")
        return read

    def poll(self, read: int) -> bool:
        """Moves the reads along, and says whether this one has ended. It is then released."""
        with self._lock:
            if self._call("getXferStatus", read) != nixl.NIXL_SUCCESS:
                return False
            self._reads.remove(read)
            self._call("releaseXferReq", read)
        return True

    def close(self) -> None:
        """Destroys its connections and registrations. Nothing reaches the memory afterwards."""
        with self._lock:
            try:
                while self._reads:
                    self._call("releaseXferReq", self._reads.pop())
            finally:
                self._agent = None  # the only reference

    def _call(self, method: str, *arguments: Any) -> Any:
        if self._agent is None:
            raise OSError("the NIXL connection has been closed")
        try:
            return getattr(self._agent, method)(*arguments)
        except Exception as error:  # NIXL's exceptions have no base class of their own
            raise OSError(f"NIXL's {method}: {error}") from None


def _segment(on_gpu: bool) -> Any:
    return nixl.VRAM_SEG if on_gpu else nixl.DRAM_SEG


def _descriptors(addresses: np.ndarray, sizes: np.ndarray, on_gpu: bool) -> Any:
    # The third column is a device number, which only has to match the registration's.
    rows = np.stack([addresses, sizes, np.zeros_like(sizes)], axis=1)
    return nixl.nixlXferDList(_segment(on_gpu), rows)
