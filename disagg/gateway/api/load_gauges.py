"""The fleet's queue and KV cache gauges, under vLLM's names.

Those are what the endpoint picker of Kubernetes' Gateway API Inference Extension reads by default.
It takes one sample of each, so every gateway reports the whole fleet, with no labels.
"""

import asyncio
import time
from collections.abc import Sequence

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from disagg.gateway.api.status import ask_workers
from disagg.gateway.core import GatewayCore
from disagg.v1.controller_pb2 import WORKER_STATE_READY, Fleet, Member
from disagg.v1.worker_pb2 import GetStatusRequest, WorkerStatus

# An endpoint picker scrapes each gateway 20 times a second, which the workers should not feel.
FRESH_SECONDS = 0.25


class LoadGauges:
    def __init__(self, core: GatewayCore) -> None:
        self._core, self._lock = core, asyncio.Lock()
        self._families, self._read_at = list[Metric](), -float("inf")

    async def text(self) -> bytes:
        async with self._lock:
            if time.monotonic() - self._read_at >= FRESH_SECONDS:
                members = self._core.fleet.latest.workers
                ready = Fleet(workers=(m for m in members if m.state == WORKER_STATE_READY))
                answers = await ask_workers(self._core, ready, "GetStatus", GetStatusRequest())
                self._families = _gauges([(m, status) for m, status in answers if status])
                self._read_at = time.monotonic()
        return generate_latest(self)

    def collect(self) -> list[Metric]:
        return self._families


def _gauges(answers: Sequence[tuple[Member, WorkerStatus]]) -> list[Metric]:
    """There are none without a decode worker: zeros would pass for an idle fleet."""
    if not (decoders := [answer for answer in answers if answer[0].role == "decode"]):
        return []
    waiting = sum(status.requests_waiting for _, status in answers)
    # A request in a prefill worker's queue already has its slot on a decode worker.
    queued_there = waiting - sum(status.requests_waiting for _, status in decoders)
    running = max(sum(status.slots_in_use for _, status in decoders) - queued_there, 0)
    pages = sum(status.pages for _, status in decoders)
    usage = sum(status.pages_in_use for _, status in decoders) / pages
    sizes = dict(block_size=str(decoders[0][0].endpoint.page_size), num_gpu_blocks=str(pages))
    info = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's pages.", labels=list(sizes))
    info.add_metric(list(sizes.values()), 1)
    return [
        GaugeMetricFamily("vllm:num_requests_waiting", "Requests that are queued.", waiting),
        GaugeMetricFamily("vllm:num_requests_running", "Requests being computed.", running),
        GaugeMetricFamily("vllm:kv_cache_usage_perc", "Share of pages held, from 0 to 1.", usage),
        info,
    ]
