"""Starts the workers, starts them again when they die, and tells gateways who is there."""

import asyncio
import logging
from typing import Any

import grpc
import ray

from disagg import rpc
from disagg.cluster.worker_actor import WorkerActor, WorkerSpec
from disagg.logs import log_to_stderr
from disagg.v1 import controller_pb2 as pb
from disagg.v1.controller_pb2_grpc import add_ControllerServicer_to_server

log = logging.getLogger(__name__)

RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.5, 30.0
PROGRESS_SECONDS = 0.5


class ControllerActor:
    """Ray wraps and pickles every method of an actor, so the controller itself is not one."""

    async def start(self, specs: list[WorkerSpec]) -> str:
        log_to_stderr("controller")
        self._controller = Controller(specs)
        return await self._controller.start()


class Controller:
    def __init__(self, specs: list[WorkerSpec]) -> None:
        self._specs = specs
        self._fleet = pb.Fleet(
            workers=[pb.Member(id=s.id, role=s.role, state=pb.WORKER_STATE_STARTING) for s in specs]
        )
        self._changed = asyncio.Event()

    async def start(self) -> str:
        """Returns the address of the Controller service."""
        self._server = rpc.new_server()
        add_ControllerServicer_to_server(self, self._server)
        address = rpc.listen(self._server, ray.util.get_node_ip_address())
        await self._server.start()
        self._keepers = [
            asyncio.create_task(self._keep(_worker_actor(spec), member))
            for spec, member in zip(self._specs, self._fleet.workers, strict=True)
        ]
        return address

    async def Watch(self, request: pb.WatchRequest, context: grpc.aio.ServicerContext) -> None:
        while True:
            changed = self._changed
            await context.write(self._fleet)
            await changed.wait()

    async def _keep(self, actor: Any, member: pb.Member) -> None:
        delay = RETRY_SECONDS
        while True:
            try:
                started = await self._start(actor, member)
                if isinstance(started, str):
                    self._announce(member, pb.WORKER_STATE_FAILED, started)
                    ray.kill(actor, no_restart=False)
                else:
                    member.endpoint.CopyFrom(started)
                    self._announce(member, pb.WORKER_STATE_READY)
                    delay = RETRY_SECONDS
                    await actor.live.remote()
            except ray.exceptions.RayError as error:
                if member.state == pb.WORKER_STATE_READY:
                    log.warning("%s died; starting it again", member.id)
                    member.restarts += 1
                    self._announce(member, pb.WORKER_STATE_STARTING)
                else:
                    reason = f"{member.id} died while starting: {' '.join(str(error).split())}"
                    self._announce(member, pb.WORKER_STATE_FAILED, reason)
            await asyncio.sleep(delay)
            delay = min(2 * delay, LONGEST_RETRY_SECONDS)

    async def _start(self, actor: Any, member: pb.Member) -> pb.Endpoint | str:
        # Ray fails a call that finds the actor restarting, unless the call may be retried.
        progress = actor.progress.options(max_task_retries=-1)
        member.progress = await progress.remote()
        starting = asyncio.wrap_future(actor.start.remote().future())
        while not (await asyncio.wait([starting], timeout=PROGRESS_SECONDS))[0]:
            member.progress = await progress.remote()
            self._announce(member, member.state, member.error)
        return starting.result()

    def _announce(self, member: pb.Member, state: pb.WorkerState, error: str = "") -> None:
        member.state, member.error = state, error
        if state != pb.WORKER_STATE_READY:
            member.ClearField("endpoint")
        self._changed.set()
        self._changed = asyncio.Event()


def _worker_actor(spec: WorkerSpec) -> Any:
    """Named and detached: Ray would otherwise end a worker together with its controller."""
    options = ray.remote(WorkerActor).options(
        name=spec.id,
        lifetime="detached",
        get_if_exists=True,
        max_restarts=-1,
        num_cpus=0,
        num_gpus=spec.share.gpus,
        scheduling_strategy="SPREAD",
    )
    return options.remote(spec)
