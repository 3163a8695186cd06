"""The contents of /status and /metrics, fetched from the workers on each request."""

import asyncio
from collections import Counter
from typing import Any

import grpc
from prometheus_client import Metric, generate_latest

from disagg.common.metrics import fleet_metrics
from disagg.gateway.api.restart import rollout_status
from disagg.gateway.api.worker_counters import WorkerCounters
from disagg.gateway.core import GatewayCore
from disagg.v1.controller_pb2 import WORKER_STATE_READY, Fleet, Member, WorkerState
from disagg.v1.worker_pb2 import GetMetricsRequest, GetStatusRequest, WorkerStatus
from disagg.v1.worker_pb2_grpc import WorkerStub

TIMEOUT_SECONDS = 2.0


async def fleet_status(core: GatewayCore) -> dict[str, Any]:
    fleet, workers = core.fleet.latest, []
    for member, status in await ask_workers(core, fleet, "GetStatus", GetStatusRequest()):
        entry = {
            "id": member.id,
            "role": member.role,
            "state": _state(member, status),
            "pid": member.endpoint.pid or None,
            "follower_pids": list(member.endpoint.follower_pids),
            "address": member.endpoint.address or None,
            "restarts": member.restarts,
            "outdated": member.outdated,
            "generation": member.generation,
            "error": member.error or None,
        }
        counts = WorkerStatus.DESCRIPTOR.fields_by_name
        workers.append(entry | {name: getattr(status, name, None) for name in counts})
    wanted = {role: size.wanted for role, size in sorted(fleet.pools.items())}
    present = Counter(member.role for member in fleet.workers)
    current = all(m.state == WORKER_STATE_READY and not m.outdated for m in fleet.workers)
    return {
        "model": core.model_info.name,
        "workers": workers,
        "wanted": wanted,
        "settled": current and present == Counter(wanted) and len(fleet.models) < 2,
        "rollout": rollout_status(fleet),
        "controller": {
            name: getattr(fleet.controller, name) for name in ("address", "pid", "restarts")
        },
    }


class Exposition:
    """Renders /metrics. A sidecar omits the fleet's series, so that they are counted once."""

    def __init__(self, core: GatewayCore) -> None:
        self._core, self._totals = core, dict[str, WorkerCounters]()
        self._lock = asyncio.Lock()  # an older scrape must not be stored after a newer one

    async def text(self) -> bytes:
        families = {family.name: family for family in self._core.metrics.registry.collect()}
        if self._core.is_sidecar:
            del families["disagg_worker_restarts"]
        else:
            async with self._lock:
                for family in await self._scrape_fleet():
                    if families.setdefault(family.name, family) is not family:
                        families[family.name].samples += family.samples
        for family in families.values():
            family.samples = [s for s in family.samples if not s.name.endswith("_created")]
        self._families = [family for family in families.values() if family.samples]
        return generate_latest(self)

    def collect(self) -> list[Metric]:
        return self._families

    async def _scrape_fleet(self) -> list[Metric]:
        fleet = self._core.fleet.latest
        answers = await ask_workers(self._core, fleet, "GetMetrics", GetMetricsRequest())
        states = [(member.role, _state(member, answer)) for member, answer in answers]
        families = fleet_metrics(states, {role: size.wanted for role, size in fleet.pools.items()})
        self._totals = {m.id: self._totals.get(m.id) or WorkerCounters() for m in fleet.workers}
        for member, answer in answers:
            totals, endpoint = self._totals[member.id], member.endpoint
            totals.update((endpoint.address, endpoint.pid), answer.text if answer else None)
            families += totals.collect({"role": member.role, "worker": member.id})
        return families


async def requests_are_open(core: GatewayCore) -> bool:
    """Whether any worker has an unfinished request, from any gateway."""
    answers = await ask_workers(core, core.fleet.latest, "GetStatus", GetStatusRequest())
    return any(status and status.requests_open for _, status in answers)


def _state(member: Member, answer: Any) -> str:
    state = WorkerState.Name(member.state).removeprefix("WORKER_STATE_").lower()
    return "unreachable" if state == "ready" and answer is None else state


async def ask_workers(
    core: GatewayCore, fleet: Fleet, method: str, request: Any
) -> list[tuple[Member, Any]]:
    """Calls `method` on every worker. A worker that does not respond is paired with None."""

    async def ask(member: Member) -> tuple[Member, Any]:
        if not member.endpoint.address:
            return member, None
        stub = WorkerStub(core.fleet.channels.to(member.endpoint.address))
        try:
            return member, await getattr(stub, method)(request, timeout=TIMEOUT_SECONDS)
        except grpc.aio.AioRpcError:
            return member, None

    return await asyncio.gather(*map(ask, fleet.workers))
