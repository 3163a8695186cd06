"""The controller: keeps the wanted number of workers running, and lists them to gateways.

No request depends on it. Its whole state is saved, so after a restart it takes the same port and
adopts the same workers.
"""

import asyncio
import logging
import os
from typing import cast

import grpc
import ray

from disagg import __version__
from disagg.cluster.autoscaling import Autoscaler, decode_load, prefill_load
from disagg.cluster.handshake import check_gateway
from disagg.cluster.packing import Location, pack
from disagg.cluster.placement import Placement, check_resize
from disagg.cluster.ray.fleet_state import FleetState, saved_model_files
from disagg.cluster.ray.nodes import leaving_nodes, node_resources, nodes_of
from disagg.cluster.ray.supervisor import WorkerSupervisor
from disagg.cluster.resizing import Add, next_move
from disagg.cluster.spec import WorkerSpec
from disagg.common import rpc
from disagg.common.errors import ConfigError
from disagg.common.settings import ROLES, Role
from disagg.v1 import controller_pb2 as pb
from disagg.v1.controller_pb2_grpc import add_ControllerServicer_to_server

log = logging.getLogger(__name__)


class Controller:
    """The Controller gRPC service. `template` is every worker's spec, but for its id and role."""

    def __init__(self, template: WorkerSpec) -> None:
        self._template, self._config = template, template.config
        self._state, self._channels = FleetState(), rpc.Channels(template.credentials)
        self._fleet = self._state.fleet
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
            self._fleet.model_digest, self._fleet.release = saved_model_files().digest, __version__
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
        return await asyncio.to_thread(saved_model_files)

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
        log.info("replacing every worker")
        for member in self._fleet.workers:
            member.outdated = True
        self._state.save()
        return self._fleet

    def _set_size(self, role: Role, count: int) -> None:
        self._fleet.pools[role].CopyFrom(pb.PoolSize(wanted=count, least=count))

    def _check_sizes(self, asked: dict[Role, int]) -> None:
        def refuse(message: str) -> rpc.CallError:
            return rpc.CallError(grpc.StatusCode.INVALID_ARGUMENT, message)

        if asked.get("decode") == 0:
            raise refuse("decode must be at least 1")
        for role, count in asked.items():
            if (most := self._config.most_workers(role)) and count > most:
                raise refuse(f"{role} is {count}, above --max-{role} {most}")
        counts = {role: asked.get(role, self._fleet.pools[role].wanted) for role in ROLES}
        if all(counts[role] <= self._fleet.pools[role].wanted for role in ROLES):
            return
        try:
            check_resize(Placement(self._config, self._template.demands), node_resources(), counts)
        except ConfigError as error:
            raise refuse(str(error)) from None

    def _locate(self, **more: Role) -> dict[str, list[Location]]:
        """Where the workers run or are to run, and `more` of them if there is room."""
        workers = {member.id: cast(Role, member.role) for member in self._fleet.workers}
        running = {name: nodes for name in self._supervisors if (nodes := nodes_of(name))}
        return pack(self._template.demands, node_resources(), workers | more, running)

    def _has_room(self) -> bool:
        """Whether one more worker of either role fits."""
        roles = {cast(Role, member.role) for member in self._fleet.workers}
        return all(len(self._locate(spare=role)) > len(self._fleet.workers) for role in roles)

    def _resize(self) -> None:
        workers, added = self._fleet.workers, []
        restarting = any(member.outdated for member in workers)
        while move := next_move(self._fleet, restarting and self._has_room()):
            if isinstance(move, Add):
                added.append(workers.add(id=move.id, role=move.role))
                self._state.set_state(added[-1], pb.WORKER_STATE_STARTING)
            else:
                log.info("draining %s", move.id)
                self._supervisors[move.id].retire()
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
            if not peers or not steady:
                scaler.forget()
                continue
            statuses, chunk_size = [s.status for s in peers], peers[0].member.endpoint.chunk_size
            load = decode_load(statuses) if role == "decode" else prefill_load(statuses, chunk_size)
            if (advice := scaler.advise(load, size.wanted, size.least)) != size.wanted:
                log.info("autoscaling to %d %s workers", advice, role)
                size.wanted = advice
                scaler.forget()
                self._state.save()
