"""The gateway's picture of the fleet, and its choice of workers."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import grpc
import prometheus_client

from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.common.settings import Role
from disagg.gateway.routing.prefix_router import PrefixRouter
from disagg.gateway.validation import Limits
from disagg.v1 import controller_pb2 as pb
from disagg.v1.controller_pb2_grpc import ControllerStub
from disagg.v1.worker_pb2 import GetStatusRequest
from disagg.v1.worker_pb2_grpc import WorkerStub

RETRY_SECONDS = 0.25
CONTROLLER_WAIT_SECONDS = 20.0
# A unit of load is worth this many cached tokens: a prefill worker's is a token, and a decode
# worker's a request.
TOKENS_A_LOAD = {"prefill": 1, "decode": 512}


class WorkerRegistry:
    def __init__(
        self,
        credentials: ClusterCredentials,
        wait_seconds: float,
        restarts: prometheus_client.Counter,
    ) -> None:
        self.latest = pb.Fleet()
        self.members: list[pb.Member] = []
        self.controller = ""  # its address, as this gateway reaches it
        self.connected = False
        self.epoch = 0  # grows when the fleet turns to another model
        self._fingerprint: dict[str, str] = {}
        self.limits: Limits | None = None  # known once every worker has been up
        self.channels = rpc.Channels(credentials)
        self.load: Counter[str] = Counter()  # this gateway's unfinished work on each worker
        self.router = PrefixRouter()
        self._wait_seconds = wait_seconds
        self._restarts = restarts
        self._suspects: dict[str, asyncio.Task[None]] = {}  # by address
        self._picked_at: dict[str, float] = {}
        self._changed = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.limits is not None and bool(self._usable("decode"))

    def forget_model(self) -> None:
        """No request that began before this may go on: its tokens would mean something else."""
        self.epoch += 1
        self.limits, self._fingerprint = None, {}

    async def command(self, method: str, request: Any) -> None:
        """Ask the controller for a change. On return this view shows that it was asked for."""
        away = rpc.CallError(grpc.StatusCode.UNAVAILABLE, "the controller does not answer")
        if not self.controller:
            raise away
        call = getattr(ControllerStub(self.channels.to(self.controller)), method)
        try:
            fleet = await call(request, wait_for_ready=True, timeout=CONTROLLER_WAIT_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise rpc.verdict_in(error) or away from None
        if fleet.model_digest == self.latest.model_digest:  # else its card has yet to be read
            self.update(fleet)

    def update(self, fleet: pb.Fleet) -> None:
        if fleet.version < self.latest.version:  # a command's answer overtook it
            return
        if fleet.fingerprint:
            if self._fingerprint and self._fingerprint != dict(fleet.fingerprint):
                self.forget_model()
            self._fingerprint = dict(fleet.fingerprint)
        known = {member.id: member for member in self.members}
        self.latest, self.members = fleet, list(fleet.workers)
        self.router.follow(self.members)
        for member in self.members:
            self._restarts.inc(max(0, member.restarts - known.get(member.id, member).restarts))
        decoders = [m.endpoint for m in self.members if m.role == "decode" and m.endpoint.address]
        all_up = all(member.state == pb.WORKER_STATE_READY for member in self.members)
        if decoders and (all_up or fleet.opened or self.limits):
            self.limits = Limits(decoders[0].vocab_size, min(d.max_model_len for d in decoders))
        self._wake()

    async def changed(self) -> None:
        await self._changed.wait()

    async def wait_until_ready(self, waited_seconds: float = 0.0) -> Limits:
        try:
            async with asyncio.timeout(self._wait_seconds - waited_seconds):
                while not (self.limits and self.ready):
                    await self.changed()
        except TimeoutError:
            message = f"no decode worker was ready within {self._wait_seconds:g} s"
            raise rpc.CallError(
                grpc.StatusCode.UNAVAILABLE, f"{message} (--worker-wait-seconds)"
            ) from None
        return self.limits

    def pick(self, role: Role, page_hashes: Sequence[int] = ()) -> list[pb.Member]:
        """The usable workers for a prompt with these pages, the best first; equals take turns."""

        def cost(member: pb.Member) -> tuple[int, float]:
            load = self.load[member.id] * TOKENS_A_LOAD[role]
            spared = self.router.cached_tokens(member, page_hashes)
            return load - spared, self._picked_at.get(member.id, 0)

        members = sorted(self._usable(role), key=cost)
        if members:
            self._picked_at[members[0].id] = time.monotonic()
        return members

    def is_leaving(self, member: pb.Member) -> bool:
        return all(m.state == pb.WORKER_STATE_DRAINING for m in self.members if m.id == member.id)

    def suspect(self, member: pb.Member) -> None:
        """Pass over a worker until it answers: the controller may be away, or may still reach a
        worker that this gateway cannot."""
        address = member.endpoint.address
        if address not in self._suspects:
            self._suspects[address] = asyncio.create_task(self._probe(address))
            self._wake()

    async def close(self) -> None:
        for probe in self._suspects.values():
            probe.cancel()
        await self.channels.close()

    async def _probe(self, address: str) -> None:
        while any(member.endpoint.address == address for member in self.members):
            await asyncio.sleep(RETRY_SECONDS)
            with contextlib.suppress(grpc.aio.AioRpcError):
                worker = WorkerStub(self.channels.to(address))
                if not (await worker.GetStatus(GetStatusRequest(), timeout=5)).draining:
                    break
        del self._suspects[address]
        self._wake()

    def _usable(self, role: Role) -> list[pb.Member]:
        return [
            member
            for member in self.members
            if member.role == role
            and member.state == pb.WORKER_STATE_READY
            and member.endpoint.address not in self._suspects
        ]

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
