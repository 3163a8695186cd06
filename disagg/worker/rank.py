"""One rank of a worker: an engine, and its end of the KV transfers."""

from pathlib import Path
from typing import Any, NamedTuple

from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.common.settings import EngineConfig, Role
from disagg.distributed.process_group import Rendezvous
from disagg.engine.engine import Engine
from disagg.engine.startup.builder import start_engine
from disagg.kv_cache.pools import private_memory
from disagg.kv_transfer.copier import Copier
from disagg.kv_transfer.fingerprint import fingerprint
from disagg.kv_transfer.senders import Senders
from disagg.kv_transfer.transports.grpc_transport import READ, SERVER_THREADS, MemoryService
from disagg.kv_transfer.transports.ipc_transport import Export
from disagg.v1.worker_pb2 import Pool


class Rank(NamedTuple):
    engine: Engine
    fingerprint: dict[str, str]
    senders: Senders
    pool: Pool | None  # a prefill rank's, and the server that it is read from
    memory: rpc.ThreadedListener | None

    def listen(self, host: str) -> None:
        if self.pool and self.memory:
            self.pool.address = self.memory.start(host)

    async def stop(self) -> None:
        if self.memory:
            await self.memory.stop()
        await self.senders.close()


def load_rank(
    role: Role,
    config: EngineConfig,
    folder: Path,
    credentials: ClusterCredentials,
    rendezvous: Rendezvous | None = None,
    **options: Any,
) -> Rank:
    """Loads a rank, blocking. With a rendezvous, it waits for the worker's other ranks."""
    maps = config.kv_transport == "auto"
    export = Export(mappable=maps) if role == "prefill" else None
    allocate = export.allocate if export else private_memory
    engine, loaded = start_engine(
        config, folder, decodes=not export, allocate=allocate, rendezvous=rendezvous, **options
    )
    cache = engine.runner.cache
    copier, identity = Copier(cache), fingerprint(loaded, cache.layout)
    senders = Senders(copier, credentials, may_map=maps, rank=rendezvous.rank if rendezvous else 0)
    if not export:
        return Rank(engine, identity, senders, None, None)
    export.describe(cache)
    read = MemoryService(copier, export.pool.id).read
    memory = rpc.ThreadedListener(credentials, READ, read, SERVER_THREADS)
    return Rank(engine, identity, senders, export.pool, memory)
