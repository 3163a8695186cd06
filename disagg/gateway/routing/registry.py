"""The worker registry: the gateway's copy of the fleet state, and which workers are usable."""

import asyncio
import contextlib
import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import grpc
import prometheus_client

from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.common.settings import Role
from disagg.gateway.model_info import ModelInfo
from disagg.gateway.routing.prefix_router import NOTHING_CACHED, Cached, PrefixRouter
from disagg.gateway.routing.served_model import ServedModel
from disagg.gateway.validation import Limits
from disagg.v1 import controller_pb2 as pb
from disagg.v1.controller_pb2_grpc import ControllerStub
from disagg.v1.worker_pb2 import GetStatusRequest
from disagg.v1.worker_pb2_grpc import WorkerStub

RETRY_SECONDS = 0.25
CONTROLLER_WAIT_SECONDS = 20.0


class WorkerRegistry:
    """Where a method takes a `model`, None stands for the served one."""

    def __init__(
        self,
        model_info: ModelInfo | None,
        credentials: ClusterCredentials,
        wait_seconds: float,
        restarts: prometheus_client.Counter,
    ) -> None:
        self.latest = pb.Fleet()
        self.members: list[pb.Member] = []
        self._groups: list[pb.Member] = []  # what requests are routed to
        self.controller = ""  # its address, as this gateway reaches it
        self.connected = False
        self.served = ServedModel(0, model_info)  # the one that new requests go to
        self.models = {0: self.served}  # by generation
        self.channels = rpc.Channels(credentials)
        self.router = PrefixRouter(self.channels)
        self._wait_seconds = wait_seconds
        self._restarts = restarts
        self._probes: dict[str, asyncio.Task[None]] = {}  # of unreachable workers, by address
        self._changed = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.can_serve(self.served)

    @property
    def limits(self) -> Limits | None:
        return self.served.limits

    def can_serve(self, model: ServedModel) -> bool:
        return model.limits is not None and bool(self._usable("decode", model))

    async def command(
        self, method: str, request: Any, seconds: float = CONTROLLER_WAIT_SECONDS
    ) -> None:
        """Calls a controller method, and returns once its effect shows here."""
        unavailable = rpc.CallError(grpc.StatusCode.UNAVAILABLE, "the controller does not answer")
        if not self.controller:
            raise unavailable
        call = getattr(ControllerStub(self.channels.to(self.controller)), method)
        try:
            fleet = await call(request, wait_for_ready=True, timeout=seconds)
            async with asyncio.timeout(CONTROLLER_WAIT_SECONDS):
                while self.latest.version < fleet.version:
                    await self.changed()
        except grpc.aio.AioRpcError as error:
            raise rpc.verdict_in(error) or unavailable from None
        except TimeoutError:
            raise unavailable from None

    def update(self, fleet: pb.Fleet, infos: Mapping[str, ModelInfo] = {}) -> None:
        """`infos` has the info of the fleet's models, by digest."""
        listed = fleet.models.items()
        self.models = {n: self._model(n, model, infos) for n, model in listed} or self.models
        self.served = self.models[fleet.generation]
        known = {member.id: member for member in self.members}
        self.latest, self.members = fleet, list(fleet.workers)
        self._groups = [group for member in self.members for group in groups_of(member)]
        self.router.set_workers(self._groups)
        for member in self.members:
            self._restarts.inc(max(0, member.restarts - known.get(member.id, member).restarts))
        all_up = all(member.state == pb.WORKER_STATE_READY for member in self.members)
        for model in self.models.values():
            own = [m.endpoint for m in self._groups_of(model) if m.role == "decode"]
            decoders = [endpoint for endpoint in own if endpoint.address]
            if decoders and (all_up or fleet.opened or model.limits):
                longest = min(endpoint.max_model_len for endpoint in decoders)
                model.limits = Limits(decoders[0].vocab_size, longest)
        self._wake()

    async def changed(self) -> None:
        await self._changed.wait()

    async def wait_until_ready(
        self, waited_seconds: float = 0.0, model: ServedModel | None = None
    ) -> Limits:
        try:
            async with asyncio.timeout(self._wait_seconds - waited_seconds):
                while not ((own := model or self.served).limits and self.can_serve(own)):
                    if own not in self.models.values():
                        message = "the fleet has changed its model"
                        raise rpc.CallError(grpc.StatusCode.UNAVAILABLE, message)
                    await self.changed()
        except TimeoutError:
            within = f"within {self._wait_seconds:g} s (--worker-wait-seconds)"
            message = f"no decode worker was ready {within}"
            raise rpc.CallError(grpc.StatusCode.UNAVAILABLE, message) from None
        return own.limits

    def pick(
        self,
        role: Role,
        cached: Cached = NOTHING_CACHED,
        without: Collection[str] = (),
        model: ServedModel | None = None,
    ) -> list[pb.Member]:
        """The usable workers of a role, but for some ids, as the router ranks them for a prompt."""
        members = [m for m in self._usable(role, model or self.served) if m.id not in without]
        return self.router.rank(members, role, cached)

    def cached(self, page_ids: Sequence[int], model: ServedModel | None = None) -> Cached:
        """What each worker that can be reached has of these pages. One that drains lends them."""
        addresses = (member.endpoint.address for member in self._groups_of(model or self.served))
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

    def _model(
        self, generation: int, listed: pb.Model, infos: Mapping[str, ModelInfo]
    ) -> ServedModel:
        model = self.models.get(generation)
        if not (model and model.is_still(listed)):
            model = ServedModel(generation, infos[listed.digest])
        model.fingerprint = model.fingerprint or dict(listed.fingerprint)
        return model

    def _groups_of(self, model: ServedModel) -> list[pb.Member]:
        if self.models.get(model.generation) is not model:  # its number may be another's by now
            return []
        return [member for member in self._groups if member.generation == model.generation]

    def _usable(self, role: Role, model: ServedModel) -> list[pb.Member]:
        return [
            member
            for member in self._groups_of(model)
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
