"""The Worker service: status, heartbeats and metrics."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

import grpc
from prometheus_client import generate_latest

from disagg.v1.worker_pb2 import GetMetricsRequest, GetStatusRequest, WorkerMetrics, WorkerStatus
from disagg.worker.groups import GroupClients
from disagg.worker.jobs import Jobs

HEARTBEAT_SECONDS = 1.0


class StatusService:
    """Rank 0 answers for the whole worker: its own data-parallel group, and the `groups`."""

    def __init__(self, jobs: Jobs, groups: GroupClients) -> None:
        self._jobs, self._thread, self._groups = jobs, jobs.thread, groups

    async def GetStatus(
        self, request: GetStatusRequest, context: grpc.aio.ServicerContext
    ) -> WorkerStatus:
        return self._status(await self._groups.ask("GetStatus", request))

    async def Heartbeat(self, request: GetStatusRequest, context: grpc.aio.ServicerContext) -> None:
        while True:
            await context.write(self._status(self._groups.latest.values()))
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def GetMetrics(
        self, request: GetMetricsRequest, context: grpc.aio.ServicerContext
    ) -> WorkerMetrics:
        text = generate_latest(self._thread.engine.metrics.registry).decode()
        if others := await self._groups.ask("GetMetrics", request):
            text = sum_metrics([text, *(other.text for other in others)])
        return WorkerMetrics(text=text)

    def _status(self, others: Iterable[WorkerStatus]) -> WorkerStatus:
        scheduler, seconds = self._thread.engine.scheduler, self._thread.step_seconds
        counts = dict(
            pages=scheduler.pages.capacity,
            pages_in_use=scheduler.pages.in_use,
            slots=scheduler.slots.capacity,
            slots_in_use=scheduler.slots.in_use,
            requests_waiting=len(scheduler.waiting),
            queued_tokens=self._thread.queued_tokens,
            requests_open=self._thread.open_requests,
        )
        for other in others:
            counts = {name: count + getattr(other, name) for name, count in counts.items()}
            seconds = max(seconds, other.step_seconds)
        return WorkerStatus(step_seconds=seconds, draining=self._jobs.draining, **counts)


def sum_metrics(texts: Sequence[str]) -> str:
    """Adds up the groups' series, which are the same in each. Ratios are averaged."""
    totals, lines = defaultdict[str, float](float), list[str]()
    for line in chain.from_iterable(map(str.splitlines, texts)):
        if not line.startswith("#"):
            series, _, value = line.rpartition(" ")
            totals[series] += float(value) / (len(texts) if "_ratio" in series else 1)
    for line in texts[0].splitlines():
        series = line.rpartition(" ")[0]
        lines.append(line if line.startswith("#") else f"{series} {totals[series]}")
    return "\n".join([*lines, ""])
