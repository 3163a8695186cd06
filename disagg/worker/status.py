"""The Worker service: status, heartbeats and metrics."""

import asyncio

import grpc
from prometheus_client import generate_latest

from disagg.v1.worker_pb2 import GetMetricsRequest, GetStatusRequest, WorkerMetrics, WorkerStatus
from disagg.worker.jobs import Jobs

HEARTBEAT_SECONDS = 1.0


class StatusService:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs, self._thread = jobs, jobs.thread

    async def GetStatus(
        self, request: GetStatusRequest, context: grpc.aio.ServicerContext
    ) -> WorkerStatus:
        scheduler = self._thread.engine.scheduler
        return WorkerStatus(
            pages=scheduler.pages.capacity,
            pages_in_use=scheduler.pages.in_use,
            slots=scheduler.slots.capacity,
            slots_in_use=scheduler.slots.in_use,
            requests_waiting=len(scheduler.waiting),
            queued_tokens=self._thread.queued_tokens,
            step_seconds=self._thread.step_seconds,
            requests_open=self._thread.open_requests,
            draining=self._jobs.draining,
        )

    async def Heartbeat(self, request: GetStatusRequest, context: grpc.aio.ServicerContext) -> None:
        while True:
            await context.write(await self.GetStatus(request, context))
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def GetMetrics(
        self, request: GetMetricsRequest, context: grpc.aio.ServicerContext
    ) -> WorkerMetrics:
        return WorkerMetrics(text=generate_latest(self._thread.engine.metrics.registry).decode())
