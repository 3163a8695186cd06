"""The worker supervisor: loads, watches, restarts and finally drains one worker.

Ray restarts a dead actor's process at once, with no model. Loading it, backing off, and killing a
frozen or hung one are done here.
"""

import asyncio
import contextlib
import logging
import time
from typing import Any

import grpc
import ray

from disagg.cluster.handshake import admit_worker
from disagg.cluster.ray.fleet_state import FleetState
from disagg.cluster.ray.nodes import full_folder, is_placed, restarts_of
from disagg.cluster.ray.placement_groups import remove_group
from disagg.cluster.ray.worker_actor import find_actor, worker_actor
from disagg.cluster.resizing import heirs_of
from disagg.cluster.spec import WorkerSpec
from disagg.common import rpc
from disagg.common.errors import one_line
from disagg.v1 import controller_pb2 as pb
from disagg.v1.worker_pb2 import GetStatusRequest, WorkerStatus
from disagg.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

FIRST_DELAY_SECONDS, LONGEST_DELAY_SECONDS = 0.5, 30.0
STEADY_SECONDS = 10.0  # a worker that has served this long is not in a crash loop
PROGRESS_SECONDS = 0.5
# A broken call may be the controller's own fault, so the worker gets this long to answer anew.
RECONNECT_SECONDS = 3.0
KILL_SECONDS = 15.0
CRASH_LOOP_RESTARTS = 3

_DIED = "died"


class _CannotServe(Exception):
    """The process lives, but cannot serve."""


class WorkerSupervisor:
    def __init__(
        self, spec: WorkerSpec, member: pb.Member, state: FleetState, channels: rpc.Channels
    ) -> None:
        """`member` may be in any state, since a restarted controller adopts running workers."""
        self.member, self.status = member, WorkerStatus()
        self._spec, self._state, self._channels = spec, state, channels
        self._timeout = spec.config.step_timeout_seconds
        self._serving: asyncio.Task[None] | None = None
        self._killed: tuple[Any, int] | None = None  # the actor, and which of its processes

    @property
    def may_be_busy(self) -> bool:
        """Whether it has requests, or is ready and has sent this controller no heartbeat yet."""
        unheard = self.member.state == pb.WORKER_STATE_READY and not self.status.pages
        return unheard or bool(self.status.requests_open)

    async def run(self) -> None:
        """Supervises the worker, and returns once it has been retired and is gone."""
        if self.member.state != pb.WORKER_STATE_DRAINING:
            self._serving = asyncio.create_task(self._keep_alive())
            await asyncio.wait([self._serving])
            if not self._serving.cancelled():
                self._serving.result()
        if (actor := find_actor(self.member.id)) is not None:
            seconds = self._spec.config.drain_seconds
            with contextlib.suppress(ray.exceptions.RayError, TimeoutError):
                if self.member.endpoint.address:
                    drained = actor.drain.remote(seconds, heirs_of(self._state.fleet, self.member))
                    await asyncio.wait_for(drained, seconds + KILL_SECONDS)
            ray.kill(actor)
        remove_group(self.member.id)
        while find_actor(self.member.id) is not None:  # the next worker may take its name
            await asyncio.sleep(0.1)

    def retire(self) -> None:
        self._state.set_state(self.member, pb.WORKER_STATE_DRAINING)
        if self._serving:
            self._serving.cancel()

    async def _keep_alive(self) -> None:
        member, delay = self.member, FIRST_DELAY_SECONDS
        while True:
            actor = worker_actor(self._spec)
            if member.state == pb.WORKER_STATE_READY or await self._load(actor):
                began = time.monotonic()
                await self._watch(actor)
                if time.monotonic() - began > STEADY_SECONDS:
                    delay = FIRST_DELAY_SECONDS
            # Until a worker of its model has loaded, the command reports.
            if self._state.fleet.models[member.generation].fingerprint:
                log.info("%s", f"starting {member.id} again in {delay:g} s. {member.error}".strip())
            await asyncio.sleep(delay)
            delay = min(2 * delay, LONGEST_DELAY_SECONDS)

    async def _load(self, actor: Any) -> bool:
        try:
            endpoint, member = await self._start(actor), self.member
            # A partition holds a kill back, and Ray may deliver it well after calls get through.
            if self._killed == (actor, restarts_of(actor)):
                self._kill(actor)
                return False
            if refusal := admit_worker(self._state.fleet, member.id, endpoint, member.generation):
                raise _CannotServe(refusal)
        except _CannotServe as error:
            reason = str(error)
            self._kill(actor)
        except ray.exceptions.RayError as error:
            reason = f"{self.member.id} died while starting: {one_line(error)}"
        else:
            self.member.endpoint.CopyFrom(endpoint)
            self._state.set_state(self.member, pb.WORKER_STATE_READY)
            return True
        if folder := full_folder():
            reason += f". The disk of Ray's temporary folder {folder} is full (TMPDIR)"
        self._state.set_state(self.member, pb.WORKER_STATE_FAILED, reason)
        return False

    async def _start(self, actor: Any) -> pb.Endpoint:
        if self._spec.config.pools:
            await self._wait_for_a_node(actor)
        await self._read_progress(actor)
        starting = asyncio.wrap_future(actor.start.remote().future())
        try:
            while not (await asyncio.wait([starting], timeout=PROGRESS_SECONDS))[0]:
                await self._read_progress(actor)
        finally:
            starting.cancel()
        if isinstance(started := starting.result(), str):
            raise _CannotServe(started)
        return started

    async def _wait_for_a_node(self, actor: Any) -> None:
        """Waits with no timeout: a node may have to be provisioned, or to pull an image."""
        member, began = self.member, time.monotonic()
        note = f"waiting for room in the {member.role} pool"
        while not is_placed(actor) and find_actor(member.id) is not None:
            if time.monotonic() - began > STEADY_SECONDS and member.error != note:
                log.warning("%s is %s", member.id, note)
                self._state.set_state(member, pb.WORKER_STATE_STARTING, note)
            await asyncio.sleep(PROGRESS_SECONDS)
        if member.error == note:
            self._state.set_state(member, pb.WORKER_STATE_STARTING)

    async def _read_progress(self, actor: Any) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                self.member.progress = await _progress_of(actor, self.member.id)
        except TimeoutError:
            raise _CannotServe(
                f"{self.member.id} has not answered for {self._timeout} s while starting: it is "
                "frozen, or Ray has no room for it (--step-timeout-seconds)"
            ) from None
        self._state.announce()

    async def _watch(self, actor: Any) -> None:
        """Returns when the process is gone."""
        member = self.member
        death = asyncio.create_task(_death_of(actor, member.endpoint.address))
        unresponsive = asyncio.create_task(self._watch_heartbeat(member.endpoint.address))
        naming = asyncio.create_task(self._name_heirs(actor))
        try:
            await asyncio.wait([death, unresponsive], return_when=asyncio.FIRST_COMPLETED)
            cause = _DIED if death.done() else unresponsive.result()
            log.warning("%s %s", member.id, cause)
            if cause != _DIED:
                self._kill(actor)
            member.restarts += 1
            self._state.set_state(member, pb.WORKER_STATE_STARTING)
            # Ray may take a second to see a death, and a kill then would hit the next process.
            if not (await asyncio.wait([death], timeout=KILL_SECONDS))[0] and cause == _DIED:
                self._kill(actor)
        finally:
            death.cancel()
            unresponsive.cancel()
            naming.cancel()
            self.status = WorkerStatus()

    def _kill(self, actor: Any) -> None:
        self._killed = actor, restarts_of(actor)
        ray.kill(actor, no_restart=False)

    async def _name_heirs(self, actor: Any) -> None:
        """Keeps the worker told of its peers, since a signal may drain it without us."""
        told: list[str] = []
        while True:
            changed = self._state.changed
            if (heirs := heirs_of(self._state.fleet, self.member)) != told:
                with contextlib.suppress(ray.exceptions.RayError):
                    await actor.name_heirs.remote(told := heirs)
            await changed.wait()

    async def _watch_heartbeat(self, address: str) -> str:
        """Returns the reason, once the worker has died, frozen or hung. Its heartbeat may pause for
        as long as a step may last. A process that does not even answer gRPC's pings is frozen or
        cut off."""
        hung = f"has hung for {self._timeout} s (--step-timeout-seconds); killing it"
        channel = self._channels.to(address)
        while (answer := await channel.dial(RECONNECT_SECONDS)) == "answered":
            heartbeat = WorkerStub(channel).Heartbeat(GetStatusRequest())
            try:
                while self.status.step_seconds <= self._timeout:
                    async with asyncio.timeout(self._timeout + RECONNECT_SECONDS):
                        self.status = await heartbeat.read()
                    if self.status.draining:  # it was sent SIGTERM
                        self.retire()
                return hung
            except TimeoutError:
                return hung
            except grpc.aio.AioRpcError:
                await asyncio.sleep(0.1)
            finally:
                heartbeat.cancel()
        return _DIED if answer == "refused" else "is frozen or cut off; killing it"


async def _progress_of(actor: Any, name: str) -> float:
    restarts = None
    while True:
        # Ray fails a call that finds the actor restarting. Its own retries would each be logged.
        # An answer that a partition swallowed never comes, and only another call shows that.
        with contextlib.suppress(ray.exceptions.ActorUnavailableError, TimeoutError):
            return await asyncio.wait_for(actor.progress.remote(), RECONNECT_SECONDS)
        restarts = restarts_of(actor) if restarts is None else restarts
        if restarts_of(actor) - restarts >= CRASH_LOOP_RESTARTS:
            raise _CannotServe(
                f"{name}'s process keeps dying as it starts; see its node's disk and Ray's logs"
            )
        await asyncio.sleep(0.1)


async def _death_of(actor: Any, address: str) -> None:
    with contextlib.suppress(ray.exceptions.RayError):
        await actor.live.remote(address)
