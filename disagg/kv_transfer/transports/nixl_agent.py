"""A NIXL agent on its UCX backend. Failures are TransferErrors.

This uses NIXL's bindings directly, since its Python wrapper makes the progress thread spin.
"""

import contextlib
import os
import queue
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from disagg.kv_transfer.errors import TransferError
from disagg.kv_transfer.transports.nixl_devices import Devices
from disagg.v1.worker_pb2 import NixlMemory

LANES = 3  # staging buffers for each peer, so that one is on the wire while others are copied
RUN_BYTES = 1 << 20  # longer runs are cut, so that they pack into staging buffers
CONNECT_SECONDS = 10.0
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.00005, 0.002  # between polls
_IDLE_MICROSECONDS = 20_000  # the progress thread's longest sleep; a peer wakes it
_UCX_SETTINGS = (
    "PROTO_EMULATION_ENABLE=n",  # an emulated read aborts the sender if the receiver dies
    "TCP_CONN_NB=y",  # or dialling a host that is cut off blocks for minutes
)


class Agent:
    """Registers `memory`. A `passive` agent has a thread that answers the peers which read or write
    it. Any other moves bytes itself, to or from one peer.

    A request that NIXL has released goes on moving bytes, so any failure closes the agent.
    """

    def __init__(self, devices: Devices, memory: Sequence[Tensor], passive: bool) -> None:
        try:
            import nixl
        except ImportError as error:
            raise TransferError("refused", f"NIXL cannot be imported: {error}") from None
        self._nixl, self._memory, self._lock = nixl, memory, threading.RLock()
        self._requests: set[int] = set()
        self._free: queue.SimpleQueue[Tensor] = queue.SimpleQueue()
        for buffer in memory:
            self._free.put(buffer)
        # NIXL's own parameter for this takes no network interface.
        os.environ["UCX_NET_DEVICES"] = ",".join(devices.names)
        if memory[0].is_cuda:
            torch.cuda.current_stream(memory[0].device).query()  # gives this thread the context
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = passive, _IDLE_MICROSECONDS
        config.useListenThread = False  # it would give the metadata to anyone who asks
        settings = *_UCX_SETTINGS, f"TCP_AF_PRIO={'inet6' if devices.ipv6 else 'inet'}"
        regions = [(m.data_ptr(), m.nbytes, 0, "") for m in memory]
        self._agent: Any = nixl.nixlAgent(secrets.token_hex(16), config)
        self._call("createBackend", "UCX", {"engine_config": ",".join(settings)})
        self._call("registerMem", nixl.nixlRegDList(self._segment(memory[0].is_cuda), regions), [])
        self._metadata = self._call("getLocalMD")

    @property
    def closed(self) -> bool:
        return self._agent is None

    def describe(self, memory: Tensor) -> NixlMemory:
        """All that a peer needs to reach this memory, so it must be kept from anyone else."""
        return NixlMemory(metadata=self._metadata, address=memory.data_ptr(), on_gpu=memory.is_cuda)

    def connect(self, metadata: bytes) -> None:
        self._peer = self._call("loadRemoteMD", metadata)

    @contextlib.contextmanager
    def buffer(self) -> Iterator[Tensor]:
        """One of the tensors, for a copy. If that fails, nothing more arrives in it."""
        buffer = self._free.get()
        try:
            self._check_open()
            yield buffer
        except BaseException:
            self.close()
            raise
        finally:
            self._free.put(buffer)

    def expect(self, buffer: Tensor, pool_id: bytes) -> None:
        if buffer[: len(pool_id)].numpy().tobytes() != pool_id:
            raise TransferError("corrupt", "NIXL's metadata led to other memory")

    def read(
        self, peer: NixlMemory, offsets: np.ndarray, sizes: np.ndarray, into: Tensor, seconds: float
    ) -> None:
        """Packs these byte ranges of the peer's memory `into` a buffer."""
        here = self._descriptors(into.data_ptr() + sizes.cumsum() - sizes, sizes, on_gpu=False)
        there = self._descriptors(peer.address + offsets, sizes, peer.on_gpu)
        self._move(self._nixl.NIXL_READ, here, there, seconds)

    def write(self, buffer: Tensor, size: int, into: NixlMemory, seconds: float) -> None:
        """Returns once the buffer's first bytes lie in the peer's."""
        here, there = (
            self._descriptors(np.array([address]), np.array([size]), on_gpu=False)
            for address in (buffer.data_ptr(), into.address)
        )
        self._move(self._nixl.NIXL_WRITE, here, there, seconds)

    def close(self) -> None:
        """Destroys its connections and registrations. Nothing reaches the memory afterwards."""
        with self._lock:
            while self._requests:
                with contextlib.suppress(Exception):
                    self._agent.releaseXferReq(self._requests.pop())
            self._agent = None  # the only reference

    def _move(self, operation: Any, here: Any, there: Any, seconds: float) -> None:
        began = time.monotonic()
        with self._lock:
            request = self._call("createXferReq", operation, here, there, self._peer, "", [])
            self._requests.add(request)
            self._call("postXferReq", request, "")
        while not self._has_ended(request):
            if (waited := time.monotonic() - began) > seconds:
                raise TransferError("stalled", f"a copy by NIXL did not end in {seconds:g} s")
            time.sleep(min(max(waited / 50, _SHORTEST_SLEEP), _LONGEST_SLEEP))

    def _has_ended(self, request: int) -> bool:
        """Asking is what moves the requests along. One that has ended is released."""
        with self._lock:
            if self._call("getXferStatus", request) != self._nixl.NIXL_SUCCESS:
                return False
            self._requests.remove(request)
            self._call("releaseXferReq", request)
        return True

    def _call(self, method: str, *arguments: Any) -> Any:
        self._check_open()
        try:
            return getattr(self._agent, method)(*arguments)
        except Exception as error:  # NIXL's exceptions have no base class of their own
            self.close()
            raise TransferError("unreachable", f"NIXL's {method}: {error}") from None

    def _check_open(self) -> None:
        if self.closed:
            raise TransferError("unreachable", "the NIXL connection has been closed")

    def _segment(self, on_gpu: bool) -> Any:
        return self._nixl.VRAM_SEG if on_gpu else self._nixl.DRAM_SEG

    def _descriptors(self, addresses: np.ndarray, sizes: np.ndarray, on_gpu: bool) -> Any:
        # The third column is a device number, which only has to match the registration's.
        rows = np.stack([addresses, sizes, np.zeros_like(sizes)], axis=1)
        return self._nixl.nixlXferDList(self._segment(on_gpu), rows)
