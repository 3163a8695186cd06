"""The controller: keeps the wanted number of workers running, and lists them to gateways.

No request depends on it. Its whole state is saved, so after a restart it takes the same port and
adopts the same workers.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Collection
from typing import cast

import grpc
import ray

from disagg.cluster.autoscaling import Autoscaler, decode_load, prefill_load
from disagg.cluster.handshake import check_gateway
from disagg.cluster.packing import Location, pack
from disagg.cluster.placement import Counts, Placement, check_resize
from disagg.cluster.ray.fleet_state import FleetState, saved_model_files
from disagg.cluster.ray.nodes import leaving_nodes, node_resources, nodes_of
from disagg.cluster.ray.rollouts import FindModel, Rollouts
from disagg.cluster.ray.supervisor import WorkerSupervisor
from disagg.cluster.resizing import Add, Retire, next_move
from disagg.cluster.rollout import Abandon, Switch, is_loading, next_loading_move
from disagg.cluster.spec import WorkerSpec
from disagg.common import rpc
from disagg.common.errors import ConfigError, DisaggError
from disagg.common.settings import ROLES, Role
from disagg.v1 import controller_pb2 as pb
from disagg.v1.controller_pb2_grpc import add_ControllerServicer_to_server

log = logging.getLogger(__name__)


class Controller:
    """The Controller gRPC service. `template` is a worker's spec with no id, role or model."""

    def __init__(self, template: WorkerSpec, find_model: FindModel) -> None:
        self._template, self._config = template, template.config
        self._state, self._channels = FleetState(), rpc.Channels(template.credentials)
        self._fleet = self._state.fleet
        self._rollouts = Rollouts(self._state, self._config, find_model)
        self._supervisors: dict[str, WorkerSupervisor] = {}

    async def listen(self) -> str:
        info = self._fleet.controller
        self._listener = rpc.Listener.internal(self._template.credentials)
        add_ControllerServicer_to_server(self, self._listener.server)
        if info.address:
            log.warning("restarted; adopting %d workers", len(self._fleet.workers))
            info.restarts += 1
        else:
            for role in ROLES:
                self._set_size(role, self._config.workers(role))
        port = int(info.address.rpartition(":")[2] or self._config.controller_port)
        info.address = await self._listener.start(ray.util.get_node_ip_address(), port)
        info.pid = os.getpid()
        self._state.save()
        return info.address

    async def run(self) -> None:
        """Supervises and resizes the fleet. Ends only with an error."""
        async with asyncio.TaskGroup() as self._tasks:
            for member in self._fleet.workers:
                self._adopt(member)
            for role in ROLES:
                if most := self._config.most_workers(role):
                    scaler = Autoscaler(most, self._config.autoscale_seconds)
                    self._tasks.create_task(self._autoscale(role, scaler))
            if self._config.ray_address:
                self._tasks.create_task(self._vacate_leaving_nodes())
            while True:
                self._resize()
                # Nothing announces that an old model's last request has ended.
                seconds = 0.5 if len(self._fleet.models) > 1 else None
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await self._state.changed.wait()

    async def Watch(self, request: pb.WatchRequest, context: grpc.aio.ServicerContext) -> None:
        async with rpc.aborting(context):
            check_gateway(self._fleet, request)
        while True:
            changed = self._state.changed
            await context.write(self._fleet)
            await changed.wait()

    async def GetModelFiles(
        self, request: pb.GetModelFilesRequest, context: grpc.aio.ServicerContext
    ) -> pb.ModelFiles:
        return await asyncio.to_thread(saved_model_files, request.generation)

    async def Scale(self, request: pb.ScaleRequest, context: grpc.aio.ServicerContext) -> pb.Fleet:
        asked = {role: getattr(request, role) for role in ROLES if request.HasField(role)}
        async with rpc.aborting(context):
            self._check_sizes(asked)
        for role, count in asked.items():
            log.info("scaling to %d %s workers", count, role)
            self._set_size(role, count)
        self._state.save()
        return self._fleet

    async def Restart(
        self, request: pb.RestartRequest, context: grpc.aio.ServicerContext
    ) -> pb.Fleet:
        async with rpc.aborting(context):
            try:
                if request.model or request.revision:
                    await self._rollouts.begin(request, self._fits)
                else:
                    self._replace_every_worker()
            except DisaggError as error:
                raise _refusal(str(error)) from None
        return self._fleet

    async def Hold(
        self, request: pb.HoldRequest, context: grpc.aio.ServicerContext
    ) -> pb.HoldResponse:
        self._rollouts.hold(request.generations)
        return pb.HoldResponse()

    def take_sizes(self, counts: Counts) -> None:
        """Those of a command that has taken the fleet over. An autoscaled role keeps its own."""
        for role, count in counts.items():
            if not self._config.most_workers(role):
                self._set_size(role, count)
        self._state.save()

    def _replace_every_worker(self) -> None:
        if is_loading(self._fleet):
            raise ConfigError(f"{self._fleet.rollout.source} is loading, to replace every worker")
        log.info("replacing every worker")
        for member in self._fleet.workers:
            member.outdated = True
        self._state.save()

    def _set_size(self, role: Role, count: int) -> None:
        self._fleet.pools[role].CopyFrom(pb.PoolSize(wanted=count, least=count))

    def _check_sizes(self, asked: dict[Role, int]) -> None:
        if asked.get("decode") == 0:
            raise _refusal("decode must be at least 1")
        for role, count in asked.items():
            if (most := self._config.most_workers(role)) and count > most:
                raise _refusal(f"{role} is {count}, above --max-{role} {most}")
        counts = {role: asked.get(role, self._fleet.pools[role].wanted) for role in ROLES}
        if all(counts[role] <= self._fleet.pools[role].wanted for role in ROLES):
            return
        try:
            check_resize(Placement(self._config, self._template.demands), node_resources(), counts)
        except ConfigError as error:
            raise _refusal(str(error)) from None

    def _locate(self, without: Collection[str] = (), **more: Role) -> dict[str, list[Location]]:
        """Where the workers run or are to run, and `more` of them if there is room."""
        workers = {m.id: cast(Role, m.role) for m in self._fleet.workers if m.id not in without}
        running = {name: nodes for name in self._supervisors if (nodes := nodes_of(name))}
        return pack(self._template.demands, node_resources(), workers | more, running)

    def _fits(self, role: Role, without: Collection[str]) -> bool:
        return len(self._locate(without, spare=role)) > len(self._fleet.workers) - len(without)

    def _next_move(self) -> Add | Retire | Switch | Abandon | None:
        busy = [name for name, supervisor in self._supervisors.items() if supervisor.may_be_busy]
        plan = next_loading_move if is_loading(self._fleet) else next_move
        return self._rollouts.next_to_leave(busy) or plan(self._fleet, self._fits)

    def _resize(self) -> None:
        added = list[pb.Member]()
        while move := self._next_move():
            match move:
                case Add():
                    added.append(self._fleet.workers.add(**move._asdict()))
                    self._state.set_state(added[-1], pb.WORKER_STATE_STARTING)
                case Retire(name):
                    log.info("draining %s", name)
                    self._supervisors[name].retire()
                case Switch(generation):
                    self._rollouts.switch(generation)
                case Abandon(reason):
                    self._rollouts.abandon(reason)
        self._rollouts.forget_unused_models()
        located = self._locate() if added else {}
        for member in sorted(added, key=self._start_order):
            self._adopt(member, located[member.id][0].node if member.id in located else None)

    def _start_order(self, member: pb.Member) -> tuple[bool, bool, int]:
        """Ray takes no preference for a worker of several bundles, so those get what the others
        leave. Workers of one rank come last, since they fit any gap."""
        demand = self._template.demands[cast(Role, member.role)]
        return demand.ranks == 1, demand.bundles > 1, -demand.bundle

    def _adopt(self, member: pb.Member, node: str | None = None) -> None:
        spec = self._template._replace(id=member.id, role=cast(Role, member.role), node=node)
        spec = spec.of_model(self._fleet.models[member.generation])
        supervisor = self._supervisors[member.id] = WorkerSupervisor(
            spec, member, self._state, self._channels
        )

        async def supervise() -> None:
            await supervisor.run()
            del self._supervisors[member.id]
            self._fleet.workers.remove(member)
            self._state.save()

        self._tasks.create_task(supervise())

    async def _vacate_leaving_nodes(self) -> None:
        while True:
            await asyncio.sleep(1)
            leaving = await asyncio.to_thread(leaving_nodes)
            for name, supervisor in self._supervisors.items() if leaving else ():
                draining = supervisor.member.state == pb.WORKER_STATE_DRAINING
                if not draining and leaving.intersection(nodes_of(name)):
                    log.info("draining %s, whose node is leaving", name)
                    supervisor.retire()

    async def _autoscale(self, role: Role, scaler: Autoscaler) -> None:
        size = self._fleet.pools[role]
        while True:
            await asyncio.sleep(1)
            # With no prefill worker, prompts queue on the decode workers.
            loaded_role = role if size.wanted else "decode"
            peers = [s for s in self._supervisors.values() if s.member.role == loaded_role]
            steady = all(s.member.state == pb.WORKER_STATE_READY and s.status.pages for s in peers)
            if not peers or not steady or len(self._fleet.models) > 1:
                scaler.forget()
                continue
            statuses, chunk_size = [s.status for s in peers], peers[0].member.endpoint.chunk_size
            load = decode_load(statuses) if role == "decode" else prefill_load(statuses, chunk_size)
            if (advice := scaler.advise(load, size.wanted, size.least)) != size.wanted:
                log.info("autoscaling to %d %s workers", advice, role)
                size.wanted = advice
                scaler.forget()
                self._state.save()


def _refusal(message: str) -> rpc.CallError:
    return rpc.CallError(grpc.StatusCode.INVALID_ARGUMENT, message)
