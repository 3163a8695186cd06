"""The worker registry: the gateway's copy of the fleet state, and which workers are usable."""

import asyncio
import contextlib
import copy
from collections.abc import Collection, Sequence
from typing import Any

import grpc
import prometheus_client

from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.common.settings import Role
from disagg.gateway.routing.prefix_router import NOTHING_CACHED, Cached, PrefixRouter
from disagg.gateway.validation import Limits
from disagg.v1 import controller_pb2 as pb
from disagg.v1.controller_pb2_grpc import ControllerStub
from disagg.v1.worker_pb2 import GetStatusRequest
from disagg.v1.worker_pb2_grpc import WorkerStub

RETRY_SECONDS = 0.25
CONTROLLER_WAIT_SECONDS = 20.0


class WorkerRegistry:
    def __init__(
        self,
        credentials: ClusterCredentials,
        wait_seconds: float,
        restarts: prometheus_client.Counter,
    ) -> None:
        self.latest = pb.Fleet()
        self.members: list[pb.Member] = []
        self._groups: list[pb.Member] = []  # what requests are routed to
        self.controller = ""  # its address, as this gateway reaches it
        self.connected = False
        self.epoch = 0  # incremented when the fleet changes its model
        self._fingerprint: dict[str, str] = {}
        self.limits: Limits | None = None  # known once every worker has been up
        self.channels = rpc.Channels(credentials)
        self.router = PrefixRouter(self.channels)
        self._wait_seconds = wait_seconds
        self._restarts = restarts
        self._probes: dict[str, asyncio.Task[None]] = {}  # of unreachable workers, by address
        self._changed = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.limits is not None and bool(self._usable("decode"))

    def forget_model(self) -> None:
        """Starts a new epoch. Earlier requests hold another model's tokens, and cannot resume."""
        self.epoch += 1
        self.limits, self._fingerprint = None, {}

    async def command(self, method: str, request: Any) -> None:
        """Calls a controller method, and applies the fleet state that it returns."""
        unavailable = rpc.CallError(grpc.StatusCode.UNAVAILABLE, "the controller does not answer")
        if not self.controller:
            raise unavailable
        call = getattr(ControllerStub(self.channels.to(self.controller)), method)
        try:
            fleet = await call(request, wait_for_ready=True, timeout=CONTROLLER_WAIT_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise rpc.verdict_in(error) or unavailable from None
        if fleet.model_digest == self.latest.model_digest:  # else the model info must load first
            self.update(fleet)

    def update(self, fleet: pb.Fleet) -> None:
        if fleet.version < self.latest.version:  # a command's response overtook it
            return
        if fleet.fingerprint:
            if self._fingerprint and self._fingerprint != dict(fleet.fingerprint):
                self.forget_model()
            self._fingerprint = dict(fleet.fingerprint)
        known = {member.id: member for member in self.members}
        self.latest, self.members = fleet, list(fleet.workers)
        self._groups = [group for member in self.members for group in groups_of(member)]
        self.router.set_workers(self._groups)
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
            within = f"within {self._wait_seconds:g} s (--worker-wait-seconds)"
            message = f"no decode worker was ready {within}"
            raise rpc.CallError(grpc.StatusCode.UNAVAILABLE, message) from None
        return self.limits

    def pick(
        self, role: Role, cached: Cached = NOTHING_CACHED, without: Collection[str] = ()
    ) -> list[pb.Member]:
        """The usable workers of a role, but for some ids, as the router ranks them for a prompt."""
        members = [member for member in self._usable(role) if member.id not in without]
        return self.router.rank(members, role, cached)

    def cached(self, page_ids: Sequence[int]) -> Cached:
        """What each worker that can be reached has of these pages. One that drains lends them."""
        addresses = (member.endpoint.address for member in self._groups)
        return self.router.look_up((a for a in addresses if a not in self._probes), page_ids)

    def is_draining(self, member: pb.Member) -> bool:
        return all(m.state == pb.WORKER_STATE_DRAINING for m in self._groups if m.id == member.id)

    def mark_unreachable(self, member: pb.Member) -> None:
        """Skips a worker until it answers a probe. The controller may be down, or may still reach
        a worker that this gateway cannot. Its data-parallel groups all fail together."""
        if member.endpoint.address not in self._probes:
            addresses = {member.endpoint.address, *member.endpoint.group_addresses}
            self._probes |= dict.fromkeys(addresses, asyncio.create_task(self._probe(addresses)))
            self._wake()

    async def close(self) -> None:
        for probe in self._probes.values():
            probe.cancel()
        self.router.set_workers([])
        await self.channels.close()

    async def _probe(self, addresses: set[str]) -> None:
        while addresses <= {member.endpoint.address for member in self._groups}:
            await asyncio.sleep(RETRY_SECONDS)
            if all(await asyncio.gather(*map(self._is_serving, addresses))):
                break
        for address in addresses:
            self._probes.pop(address, None)
        self._wake()

    async def _is_serving(self, address: str) -> bool:
        with contextlib.suppress(grpc.aio.AioRpcError):
            worker = WorkerStub(self.channels.to(address))
            return not (await worker.GetStatus(GetStatusRequest(), timeout=5)).draining
        return False

    def _usable(self, role: Role) -> list[pb.Member]:
        return [
            member
            for member in self._groups
            if member.role == role
            and member.state == pb.WORKER_STATE_READY
            and member.endpoint.address not in self._probes
        ]

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def groups_of(member: pb.Member) -> list[pb.Member]:
    """A worker's data-parallel groups. Each has its own load and prefix cache, and lists the
    others' addresses."""
    groups = [member]
    for number, address in enumerate(member.endpoint.group_addresses, 1):
        groups.append(group := copy.deepcopy(member))
        group.id, group.endpoint.address = f"{member.id}/{number}", address
        group.endpoint.group_addresses[number - 1] = member.endpoint.address
    return groups
