"""The gRPC server around an engine, on each group's driver rank. It does not depend on Ray."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.common.settings import EngineConfig, Role
from disagg.engine.thread import EngineThread
from disagg.v1 import worker_pb2_grpc
from disagg.v1.controller_pb2 import Endpoint
from disagg.worker.decode import DecodeService
from disagg.worker.grammars import Grammars
from disagg.worker.groups import GroupClients
from disagg.worker.jobs import Jobs
from disagg.worker.peers import Peers
from disagg.worker.prefill import PrefillService
from disagg.worker.prefixes import PrefixService
from disagg.worker.rank import Rank, load_rank
from disagg.worker.rank_clients import RankClients
from disagg.worker.status import StatusService
from disagg.worker.worker_rank import WorkerRank

_FLUSH_SECONDS = 5.0
_UINT32_MAX = (1 << 32) - 1


class Worker:
    def __init__(
        self,
        rank: Rank,
        config: EngineConfig,
        credentials: ClusterCredentials,
        cpu_threads: int | None,
        grammars: Grammars,
    ) -> None:
        self.rank, self.thread = rank, EngineThread(rank.engine, cpu_threads)
        self._jobs = jobs = Jobs(self.thread, config.max_queue, grammars)
        self._rank_clients = RankClients(credentials, self.thread.abandon)
        self._groups = GroupClients(credentials, self.thread.abandon)
        self._address = ""
        self._handing_over: asyncio.Task[None] | None = None
        self.ended = self.thread.ended
        self._listener = rpc.Listener.internal(credentials)
        self._server = self._listener.server
        worker_pb2_grpc.add_WorkerServicer_to_server(
            StatusService(jobs, self._groups), self._server
        )
        self._peers = peers = Peers(self.thread, rank, self._rank_clients)
        self._prefixes = PrefixService(jobs, rank, self._rank_clients.pools, peers)
        if rank.engine.scheduler.prefixes:
            worker_pb2_grpc.add_PrefixesServicer_to_server(self._prefixes, self._server)
        if rank.role == "prefill":
            pools = self._rank_clients.pools
            PrefillService(jobs, rank.fingerprint, pools, peers).add_to(self._server)
        else:
            below = config.local_prefill_below
            service = DecodeService(jobs, rank, self._rank_clients, peers, below)
            worker_pb2_grpc.add_DecodeServicer_to_server(service, self._server)

    @classmethod
    async def load(
        cls,
        role: Role,
        config: EngineConfig,
        folder: Path,
        credentials: ClusterCredentials,
        cpu_threads: int | None = None,
        **options: Any,
    ) -> "Worker | WorkerRank":
        """Loads any rank of a worker. The driver of each data-parallel group is a Worker."""
        rank = await asyncio.to_thread(load_rank, role, config, folder, credentials, **options)
        if (group := rank.engine.group) and not group.is_driver:
            return WorkerRank(rank, credentials, cpu_threads)
        vocab_size = rank.engine.runner.model.vocab_size
        grammars = await asyncio.to_thread(Grammars.load, config, folder, vocab_size)
        return cls(rank, config, credentials, cpu_threads, grammars)

    async def listen(self, host: str, port: int = 0) -> Endpoint:
        """Starts serving. Every rank of the worker must be listening before a request is sent."""
        await self.rank.listen(host)
        self._rank_clients.pools += filter(None, [self.rank.pool])
        address, group_addresses = await self._listener.start(host, port), list[str]()
        self._address = address
        addresses, pids = zip(*await self.rank.introduce(address), strict=True)
        if group := self.rank.engine.group:
            await self._rank_clients.attend([addresses[rank] for rank in group.own_group[1:]])
            if not group.rank:
                group_addresses = list(addresses[:: group.layout.group_ranks][1:])
                self._groups.attend(group_addresses)
        engine, model = self.thread.engine, self.thread.engine.runner.model
        prefixes = engine.scheduler.prefixes
        return Endpoint(
            address=address,
            pid=os.getpid(),
            follower_pids=pids[1:],
            group_addresses=group_addresses,
            max_model_len=engine.max_model_len,
            vocab_size=model.vocab_size,
            chunk_size=engine.chunk_size,
            device=model.device.type,
            dtype=str(model.dtype).removeprefix("torch."),
            fingerprint=self.rank.fingerprint,
            page_size=engine.runner.cache.layout.page_size,
            prefix_pages=min(prefixes.tiers.page_capacity, _UINT32_MAX) if prefixes else 0,
            max_seqs=engine.scheduler.slots.capacity,
            has_state=bool(engine.runner.cache.layout.whole.slot_bytes),
            hash_ahead=prefixes.ahead if prefixes else 0,
        )

    async def drain(self, seconds: float, heirs: Sequence[str] = ()) -> None:
        """Refuses new calls and waits for the open ones. Any that are left fail over. In the time
        that remains, it passes its latest conversations on to the workers at `heirs`."""
        self._jobs.draining = True
        self._groups.release()
        deadline = time.monotonic() + seconds
        await _until(lambda: not self._is_busy(), deadline)
        if heirs:
            # Ray's actor may be told to drain twice: by a signal, and then by the controller.
            self._handing_over = self._handing_over or asyncio.create_task(
                self._peers.hand_over(self._address, heirs, deadline - time.monotonic())
            )
            await asyncio.shield(self._handing_over)
        await _until(lambda: not self.thread.engine.moving, deadline)  # the disk tier's writes
        self._prefixes.feed.close()
        # A call that has ended here may still have messages on their way.
        await self._server.stop(None if self._is_busy() else _FLUSH_SECONDS)

    def _is_busy(self) -> bool:
        return bool(self.thread.open_requests or self._jobs.relayed)

    async def stop(self) -> None:
        await self._server.stop(None)
        await self.rank.stop()
        await self.thread.stop()
        await asyncio.to_thread(self.thread.engine.close)
        await self._rank_clients.close()
        await self._groups.close()


async def _until(condition: Callable[[], bool], deadline: float) -> None:
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
