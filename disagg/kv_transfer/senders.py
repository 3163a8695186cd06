"""A rank's open transports to the ranks that it pulls from, each kept while its worker lives."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import grpc

from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.kv_transfer.copier import Copier
from disagg.kv_transfer.errors import TransferError
from disagg.kv_transfer.transports.base import Source
from disagg.kv_transfer.transports.grpc_transport import GrpcSource
from disagg.kv_transfer.transports.ipc_transport import IpcSource, boot_id
from disagg.kv_transfer.transports.nixl_transport import Nixl
from disagg.v1.worker_pb2 import GetStatusRequest, Pool
from disagg.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)


@dataclass
class _Sender:
    source: asyncio.Task[Source]
    watch: asyncio.Task[None] = field(init=False)
    users: int = 0
    unused: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def broken(self) -> bool:
        return self.source.done() and self.source.result().broken


class Senders:
    def __init__(
        self, copier: Copier, credentials: ClusterCredentials, may_map: bool, shard: int, nixl: Nixl
    ) -> None:
        self.shard, self.copier, self._credentials = shard, copier, credentials
        self.channels = rpc.Channels(credentials)
        self._may_map, self._nixl, self._closed = may_map, nixl, asyncio.Event()
        self._known: dict[bytes, _Sender] = {}
        self._watches: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def source(self, address: str, pool: Pool, nbytes: int) -> AsyncIterator[Source]:
        """The transport to a cache pool of `nbytes` on the worker at `address`, or on this one."""
        if pool.id in self._known and self._known[pool.id].broken:
            self._known.pop(pool.id).watch.cancel()
        if pool.id not in self._known:
            opening = asyncio.create_task(asyncio.to_thread(self._open, pool, nbytes, not address))
            new = self._known[pool.id] = _Sender(opening)
            new.watch = watch = asyncio.create_task(self._keep(address, pool.id, new))
            self._watches.add(watch)
            watch.add_done_callback(self._watches.discard)
        sender = self._known[pool.id]
        sender.users += 1
        sender.unused.clear()
        try:
            yield await asyncio.shield(sender.source)
        finally:
            sender.users -= 1
            if not sender.users:
                sender.unused.set()

    async def close(self) -> None:
        self._closed.set()
        await self.channels.close()
        await asyncio.gather(*self._watches, return_exceptions=True)

    def _open(self, pool: Pool, nbytes: int, sibling: bool) -> Source:
        same_host = pool.boot_id and pool.boot_id == boot_id()
        if (self._may_map or sibling) and same_host and pool.WhichOneof("handle"):
            try:
                return IpcSource(pool, nbytes, self.copier)
            except (ImportError, OSError) as error:
                log.warning("cannot map the pool at %s: %s", pool.address, error)
        if self._nixl.devices and pool.HasField("nixl"):
            try:
                return self._nixl.open(pool)
            except TransferError as error:
                log.warning("the pool at %s takes gRPC, since NIXL failed: %s", pool.address, error)
        elif self._nixl.devices:
            log.info("the pool at %s takes gRPC, since it does not offer NIXL", pool.address)
        return GrpcSource(pool, self._credentials)

    async def _keep(self, address: str, pool_id: bytes, sender: _Sender) -> None:
        """Closes the transport when its worker dies, since the replacement needs the memory."""
        try:
            if not address:
                await self._closed.wait()
                return
            with contextlib.suppress(grpc.aio.AioRpcError):
                heartbeat = WorkerStub(self.channels.to(address)).Heartbeat(GetStatusRequest())
                async for status in heartbeat:
                    if status.draining:  # an open call would hold up its exit
                        heartbeat.cancel()
                        break
        finally:
            if self._known.get(pool_id) is sender:
                del self._known[pool_id]
            await sender.unused.wait()
            await asyncio.to_thread((await sender.source).close)
