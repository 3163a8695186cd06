"""One rank of a worker: an engine, and its end of the KV transfers."""

import asyncio
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.common.errors import ConfigError, ModelError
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
from disagg.kv_transfer.transports.nixl_devices import INSTALL, is_installed
from disagg.kv_transfer.transports.nixl_transport import Nixl
from disagg.v1.worker_pb2 import Pool


class Rank(NamedTuple):
    role: Role
    engine: Engine
    fingerprint: dict[str, str]
    senders: Senders
    pool: Pool | None  # if other ranks read from it, and the server that they read from
    memory: rpc.ThreadedListener | None
    nixl: Nixl

    async def introduce(self, address: str) -> list[tuple[str, int]]:
        """Every rank's address and process id. It is a collective of the whole worker."""
        own, group = json.dumps([address, os.getpid(), self.fingerprint]), self.engine.group
        texts = await asyncio.to_thread(group.all_gather_text, own) if group else [own]
        ranks = list(map(json.loads, texts))
        if any(fingerprint != self.fingerprint for *_, fingerprint in ranks):
            raise ModelError("the ranks of one worker have loaded different checkpoints")
        return [(address, pid) for address, pid, _ in ranks]

    async def listen(self, host: str) -> None:
        await asyncio.to_thread(self.nixl.start, host, self.pool)
        if self.pool and self.memory:
            self.pool.address = self.memory.start(host)

    async def stop(self) -> None:
        if self.memory:
            await self.memory.stop()
        await asyncio.to_thread(self.nixl.stop)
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
    maps, for_nixl, export = config.kv_transport == "auto", config.kv_transport == "nixl", None
    if for_nixl and not is_installed():
        raise ConfigError(f"--kv-transport nixl needs NIXL on every node: {INSTALL}")
    if role == "prefill":
        export = Export(maps, for_nixl)
    elif rendezvous and rendezvous.layout.tensor > 1:  # its siblings read replicated pages from it
        export = Export(not config.host_cache_gib)
    elif not config.no_prefix_cache:  # its peers read cached prefixes
        export = Export(maps and not config.host_cache_gib, for_nixl)
    options |= dict(
        decodes=role == "decode", allocate=export.allocate if export else private_memory
    )
    engine, loaded = start_engine(config, folder, rendezvous=rendezvous, **options)
    cache, shard = engine.runner.cache, loaded.model.ranks.rank
    copier, identity = Copier(cache), fingerprint(loaded, cache.layout.whole)
    nixl = Nixl(config.kv_transport, copier, credentials)
    senders = Senders(copier, credentials, maps, shard, nixl)
    if not export:
        return Rank(role, engine, identity, senders, None, None, nixl)
    export.describe(cache, shard)
    read = MemoryService(copier, export.pool.id, nixl.write).read
    memory = rpc.ThreadedListener(credentials, READ, read, SERVER_THREADS)
    return Rank(role, engine, identity, senders, export.pool, memory, nixl)
