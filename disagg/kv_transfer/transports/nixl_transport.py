"""The NIXL transport: one-sided reads by RDMA or shared memory, and writes by TCP.

NIXL cannot cancel either, so neither lands in the KV cache. It lands in a staging buffer, and is
scattered from there only if its request still owns the pages. Each peer has an agent of its own,
whose closing ends what is in flight, and disturbs no other peer.
"""

import logging

import numpy as np

from disagg.common.credentials import ClusterCredentials
from disagg.common.errors import ConfigError
from disagg.kv_transfer.copier import Copier
from disagg.kv_transfer.errors import TransferError
from disagg.kv_transfer.transports.ipc_transport import boot_id
from disagg.kv_transfer.transports.nixl_agent import Agent
from disagg.kv_transfer.transports.nixl_devices import Devices, choose_devices
from disagg.kv_transfer.transports.nixl_reads import ReadSource
from disagg.kv_transfer.transports.nixl_writes import Writers, WriteSource
from disagg.v1.worker_pb2 import NixlMemory, Pool

log = logging.getLogger(__name__)


class Nixl:
    """A rank's NIXL, at both ends of a KV transfer. `transport` is --kv-transport."""

    def __init__(self, transport: str, copier: Copier, credentials: ClusterCredentials) -> None:
        self._transport, self._copier, self._credentials = transport, copier, credentials
        self.devices: Devices | None = None  # set by `start`, if the rank uses NIXL
        self._agent: Agent | None = None
        self._writers: Writers | None = None

    def start(self, host: str, pool: Pool | None) -> None:
        """Chooses the devices, and offers the KV cache in the description of its `pool`."""
        self.devices = choose_devices(self._transport, host, self._credentials.tls is not None)
        if not (self.devices and pool) or pool.host_offset:  # a host cache lies outside the block
            return
        memory = self._copier.cache.memory
        try:
            self._agent = Agent(self.devices, [memory], passive=True)
            pool.nixl.CopyFrom(self._agent.describe(memory))
        except TransferError as error:
            if self._transport == "nixl":
                raise ConfigError(f"--kv-transport nixl: {error}") from None
            log.warning("the KV cache will leave over gRPC: %s", error)
        if not self.devices.rdma:
            self._writers = Writers(self.devices, self._copier)

    def open(self, pool: Pool) -> ReadSource | WriteSource:
        """The transport to a pool that offers NIXL. It blocks, and may raise TransferError."""
        assert self.devices
        if self.devices.rdma:
            return ReadSource(pool, self.devices, self._copier)
        if pool.boot_id == boot_id() and not pool.nixl.on_gpu:
            try:
                return ReadSource(pool, self.devices, self._copier)
            except TransferError as error:  # as from another container
                log.info("the pool at %s takes TCP, not shared memory: %s", pool.address, error)
        return WriteSource(pool, self.devices, self._copier, self._credentials)

    def write(self, offsets: np.ndarray, sizes: np.ndarray, into: NixlMemory) -> None:
        """Packs these byte ranges of the KV cache `into` a receiver's buffer."""
        if not self._writers:
            raise TransferError("refused", "this worker does not use NIXL by TCP")
        self._writers.write(offsets, sizes, into)

    def stop(self) -> None:
        if self._agent:
            self._agent.close()
        if self._writers:
            self._writers.close()
