"""The gateway's picture of the fleet, and its choice of workers."""

import asyncio
import contextlib
import time
from collections import Counter

import grpc
import prometheus_client

from disagg import rpc
from disagg.config import Role
from disagg.gateway.validation import Limits
from disagg.v1 import controller_pb2 as pb
from disagg.v1.controller_pb2_grpc import ControllerStub

WORKER_WAIT_SECONDS = 60.0
# A worker that failed a call is passed over until the controller has had time to notice.
SUSPECT_SECONDS = 1.0


class FleetView:
    def __init__(self, restarts: prometheus_client.Counter) -> None:
        self.members: list[pb.Member] = []
        self.limits: Limits | None = None  # known once every worker has been up
        self.channels = rpc.Channels()
        self.load: Counter[str] = Counter()  # this gateway's unfinished work on each worker
        self._restarts = restarts
        self._suspects: dict[str, float] = {}
        self._picked_at: dict[str, float] = {}
        self._changed = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self.limits is not None and bool(self._usable("decode"))

    async def follow(self, controller: str) -> None:
        """Runs until cancelled. While the controller is away, its last word stands."""
        async with rpc.connect(controller) as channel:
            while True:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    watch = ControllerStub(channel).Watch(pb.WatchRequest(), wait_for_ready=True)
                    async for fleet in watch:
                        self.update(fleet)
                await asyncio.sleep(0.5)

    def update(self, fleet: pb.Fleet) -> None:
        known = {member.id: member for member in self.members}
        self.members = list(fleet.workers)
        for member in self.members:
            before = known.get(member.id, member)
            self._restarts.inc(max(0, member.restarts - before.restarts))
            if before.endpoint.address != member.endpoint.address:
                self.channels.forget_if_down(before.endpoint.address)
                self._suspects.pop(member.id, None)
        decoders = [m.endpoint for m in self.members if m.role == "decode" and m.endpoint.address]
        all_up = all(member.state == pb.WORKER_STATE_READY for member in self.members)
        if decoders and (all_up or self.limits):
            self.limits = Limits(decoders[0].vocab_size, min(d.max_model_len for d in decoders))
        self._wake()

    async def changed(self) -> None:
        await self._changed.wait()

    async def wait_until_ready(self) -> Limits:
        try:
            async with asyncio.timeout(WORKER_WAIT_SECONDS):
                while not (self.limits and self.ready):
                    await self.changed()
        except TimeoutError:
            message = f"no decode worker was ready within {WORKER_WAIT_SECONDS:g} s"
            raise rpc.CallError(grpc.StatusCode.UNAVAILABLE, message) from None
        return self.limits

    def pick(self, role: Role) -> pb.Member | None:
        """The least loaded; equals take turns."""
        member = min(
            self._usable(role),
            key=lambda m: (self.load[m.id], self._picked_at.get(m.id, 0)),
            default=None,
        )
        if member:
            self._picked_at[member.id] = time.monotonic()
        return member

    def suspect(self, member: pb.Member) -> None:
        self._suspects[member.id] = time.monotonic() + SUSPECT_SECONDS
        asyncio.get_running_loop().call_later(SUSPECT_SECONDS + 0.01, self._wake)
        self._wake()

    def _usable(self, role: Role) -> list[pb.Member]:
        return [
            member
            for member in self.members
            if member.role == role
            and member.state == pb.WORKER_STATE_READY
            and self._suspects.get(member.id, 0) <= time.monotonic()
        ]

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
