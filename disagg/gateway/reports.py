"""Status and metrics, read from the workers when asked."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import grpc
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from disagg.gateway.core import Core
from disagg.v1.controller_pb2 import WORKER_STATE_READY, Fleet, Member, WorkerState
from disagg.v1.worker_pb2 import GetMetricsRequest, GetStatusRequest, WorkerStatus
from disagg.v1.worker_pb2_grpc import WorkerStub

ANSWER_SECONDS = 2.0


class _Families(NamedTuple):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


async def fleet_status(core: Core) -> dict[str, Any]:
    fleet, workers = core.fleet.latest, []
    for member, status in await _ask_workers(core, fleet, "GetStatus", GetStatusRequest()):
        state = WorkerState.Name(member.state).removeprefix("WORKER_STATE_").lower()
        entry = {
            "id": member.id,
            "role": member.role,
            "state": "unreachable" if state == "ready" and status is None else state,
            "pid": member.endpoint.pid or None,
            "follower_pids": list(member.endpoint.follower_pids),
            "address": member.endpoint.address or None,
            "restarts": member.restarts,
            "outdated": member.outdated,
            "error": member.error or None,
        }
        counts = WorkerStatus.DESCRIPTOR.fields_by_name
        workers.append(entry | {name: getattr(status, name, None) for name in counts})
    wanted = {role: size.wanted for role, size in sorted(fleet.pools.items())}
    present = Counter(member.role for member in fleet.workers)
    current = all(m.state == WORKER_STATE_READY and not m.outdated for m in fleet.workers)
    return {
        "model": core.card.name,
        "workers": workers,
        "wanted": wanted,
        "settled": current and present == Counter(wanted),
        "controller": {
            name: getattr(fleet.controller, name) for name in ("address", "pid", "restarts")
        },
    }


async def metrics_text(core: Core) -> bytes:
    """The gateway's series and every worker's. A worker that does not answer is left out."""
    families = {family.name: family for family in core.metrics.registry.collect()}
    for member, answer in await _ask_workers(
        core, core.fleet.latest, "GetMetrics", GetMetricsRequest()
    ):
        labels = {"role": member.role, "worker": member.id}
        for family in text_string_to_metric_families(answer.text if answer else ""):
            samples = [s._replace(labels=s.labels | labels) for s in family.samples]
            family.samples = []
            families.setdefault(family.name, family).samples += samples
    for family in families.values():
        family.samples = [s for s in family.samples if not s.name.endswith("_created")]
    return generate_latest(_Families([family for family in families.values() if family.samples]))


async def _ask_workers(
    core: Core, fleet: Fleet, method: str, request: Any
) -> list[tuple[Member, Any]]:
    """Each worker with its answer, or with None."""

    async def ask(member: Member) -> tuple[Member, Any]:
        if not member.endpoint.address:
            return member, None
        stub = WorkerStub(core.fleet.channels.to(member.endpoint.address))
        try:
            return member, await getattr(stub, method)(request, timeout=ANSWER_SECONDS)
        except grpc.aio.AioRpcError:
            return member, None

    return await asyncio.gather(*map(ask, fleet.workers))
