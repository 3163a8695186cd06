"""NIXL by TCP: the receiver asks over Memory.Read, and the sender writes to its staging buffer.

TCP has no one-sided read. UCX can emulate one, but then aborts the sender's process if the receiver
dies before the reply has left.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from torch import Tensor

from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.common.metrics import Transport
from disagg.kv_transfer import errors
from disagg.kv_transfer.copier import STAGING_BYTES, Copier, WriteGuard
from disagg.kv_transfer.errors import TransferError
from disagg.kv_transfer.transports.base import divide
from disagg.kv_transfer.transports.grpc_transport import READ, call_read, read_request
from disagg.kv_transfer.transports.nixl_agent import CONNECT_SECONDS, LANES, RUN_BYTES, Agent
from disagg.kv_transfer.transports.nixl_devices import Devices
from disagg.v1.worker_pb2 import NixlMemory, Pool
from disagg_kernels.copy import Runs

IDLE_SECONDS = 30.0  # a receiver that asks for nothing this long may be gone


class Writers:
    """The sender's end: an agent for each receiver."""

    def __init__(self, devices: Devices, copier: Copier) -> None:
        self._devices, self._copier, self._lock = devices, copier, threading.Lock()
        self._agents: dict[bytes, tuple[Agent, float]] = {}  # by metadata; with its last use

    def write(self, offsets: np.ndarray, sizes: np.ndarray, into: NixlMemory) -> None:
        agent = self._agent_for(into.metadata)
        with agent.buffer() as buffer:
            self._copier.gather_into(Runs.packed(offsets, sizes), buffer.data_ptr())
            agent.write(buffer, int(sizes.sum()), into, errors.STALL_SECONDS)

    def close(self) -> None:
        with self._lock:
            while self._agents:
                self._agents.popitem()[1][0].close()

    def _agent_for(self, metadata: bytes) -> Agent:
        with self._lock:
            now = time.monotonic()
            for key, (agent, used) in list(self._agents.items()):
                if agent.closed or (key != metadata and now - used > IDLE_SECONDS):
                    self._agents.pop(key)[0].close()
            if metadata in self._agents:
                agent = self._agents[metadata][0]
            else:
                buffers = [self._copier.staging() for _ in range(LANES)]
                agent = Agent(self._devices, buffers, passive=False)
                agent.connect(metadata)
            self._agents[metadata] = agent, now
        return agent


class WriteSource:
    """The receiver's end. Raises TransferError if the sender cannot write to it."""

    transport: Transport = "nixl"
    lanes, by_layer = LANES, True

    def __init__(
        self, pool: Pool, devices: Devices, copier: Copier, credentials: ClusterCredentials
    ) -> None:
        buffers = [copier.staging() for _ in range(LANES)]
        self._agent, self._pool_id = Agent(devices, buffers, passive=True), pool.id
        self._connection = rpc.Connection(pool.address, credentials, READ)
        self.threads = ThreadPoolExecutor(LANES, "nixl")
        try:
            with self._agent.buffer() as buffer:
                self._ask(np.array([0]), np.array([16]), buffer, CONNECT_SECONDS)
                self._agent.expect(buffer, pool.id)
        except TransferError:
            self.close()
            raise

    @property
    def broken(self) -> bool:
        return self._agent.closed

    def split(self, runs: Runs) -> list[Runs]:
        runs = runs.cut(RUN_BYTES)
        return divide(runs, runs.sizes, STAGING_BYTES - RUN_BYTES)

    def begin(self, runs: Runs, guard: WriteGuard) -> Callable[[], None]:
        return partial(self.copy, runs, guard)

    def copy(self, runs: Runs, guard: WriteGuard) -> None:
        with self._agent.buffer() as buffer:
            self._ask(runs.sources, runs.sizes, buffer, errors.STALL_SECONDS)
            guard.write(Runs.packed(runs.targets, runs.sizes).reversed(), buffer.data_ptr())

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self._agent.close()
        self._connection.close()

    def _ask(self, offsets: np.ndarray, sizes: np.ndarray, buffer: Tensor, seconds: float) -> None:
        message = read_request(self._pool_id, offsets, sizes, self._agent.describe(buffer))
        for _ in call_read(self._connection, message, seconds):
            raise TransferError("corrupt", "a frame came in place of a write")
