"""A request's way through the gateway, whichever front it came in by."""

import asyncio
import time

import grpc

from disagg.config import ServeConfig
from disagg.gateway.card import ModelCard
from disagg.gateway.completion import Completion
from disagg.gateway.fleet_view import FleetView
from disagg.gateway.intake import Intake
from disagg.gateway.relay import Relay, Send
from disagg.keys import ClusterKeys
from disagg.metrics import GatewayMetrics
from disagg.rpc import CallError
from disagg.v1.inference_pb2 import FINISH_REASON_STOP, Finish, GenerateRequest

_OUTCOMES = {
    grpc.StatusCode.INVALID_ARGUMENT: "invalid",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "refused",
}


class Core:
    def __init__(self, card: ModelCard, config: ServeConfig, keys: ClusterKeys) -> None:
        self.card, self.metrics = card, GatewayMetrics()
        self.fleet = FleetView(keys, config.worker_wait_seconds, self.metrics.worker_restarts)
        self._intake, self._last_try = Intake(card, config.max_queue), asyncio.Lock()

    async def generate(self, request: GenerateRequest, send: Send) -> None:
        """Sends each response in turn, or raises CallError. Cancelling it frees the workers."""
        outcome = "error"
        try:
            finish = await self._generate(request, send)
            outcome = "stop" if finish.reason == FINISH_REASON_STOP else "length"
        except CallError as error:
            outcome = _OUTCOMES.get(error.code, "error")
            raise
        except asyncio.CancelledError:
            outcome = "cancelled"
            raise
        finally:
            self.metrics.requests.labels(outcome).inc()

    async def _generate(self, request: GenerateRequest, send: Send) -> Finish:
        arrived = time.perf_counter()
        if (limits := self.fleet.limits) is None:
            with self._intake.waiting():
                limits = await self.fleet.wait_until_ready()
        began = time.perf_counter()
        job = await self._intake.job_for(request, limits)
        completion = Completion(
            request, job, self.card.vocabulary, self.metrics, arrived, time.perf_counter() - began
        )
        return await Relay(self.fleet, self._intake, self._last_try, completion, send).run()
