"""A request's way through the gateway, whichever front it came in by."""

import asyncio
import time
import uuid

import grpc

from disagg.common.credentials import ClusterKeys
from disagg.common.logs import fields, request_log
from disagg.common.metrics import STAGES, GatewayMetrics
from disagg.common.rpc import CallError
from disagg.common.settings import GatewayConfig
from disagg.gateway.completion import Completion
from disagg.gateway.model_info import ModelCard
from disagg.gateway.routing.admission import Intake
from disagg.gateway.routing.failover import Relay, Send
from disagg.gateway.routing.registry import FleetView
from disagg.gateway.validation import LONGEST_NAME
from disagg.v1.inference_pb2 import FINISH_REASON_STOP, Finish, GenerateRequest

_OUTCOMES = {
    grpc.StatusCode.INVALID_ARGUMENT: "invalid",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "refused",
}


class Core:
    def __init__(self, card: ModelCard | None, config: GatewayConfig, keys: ClusterKeys) -> None:
        """A sidecar starts with no card, and is given the controller's."""
        self.is_sidecar, self._card, self.metrics = card is None, card, GatewayMetrics()
        self.fleet = FleetView(keys, config.worker_wait_seconds, self.metrics.worker_restarts)
        self._intake, self._last_try = Intake(config.max_queue), asyncio.Lock()
        self.metrics.controller_connected.set_function(lambda: self.fleet.connected)

    @property
    def card(self) -> ModelCard:
        if self._card is None:
            message = f"the controller at {self.fleet.controller} has not answered yet"
            raise CallError(grpc.StatusCode.UNAVAILABLE, message)
        return self._card

    def adopt(self, card: ModelCard) -> None:
        self._card = card

    async def generate(self, request: GenerateRequest, size: int, send: Send) -> Finish:
        """Sends each response in turn, or raises CallError. Cancelling it frees the workers.
        `size` is the request's, in bytes: the fronts know it, and ByteSize would serialise it."""
        request.request_id = request.request_id or uuid.uuid4().hex
        outcome, details = "error", dict[str, object]()
        try:
            finish = await self._generate(request, size, send)
            outcome = "stop" if finish.reason == FINISH_REASON_STOP else "length"
            details = {field.name: count for field, count in finish.usage.ListFields()}
            details |= {f"{s}_seconds": round(finish.stage_seconds[s], 4) for s in STAGES}
            return finish
        except CallError as error:
            outcome = _OUTCOMES.get(error.code, "error")
            details = {"status": error.code.name}  # its message may quote the request
            raise
        except (asyncio.CancelledError, ConnectionError):
            outcome = "cancelled"
            raise
        finally:
            self.metrics.requests.labels(outcome).inc()
            about = fields(request_id=request.request_id[:LONGEST_NAME], outcome=outcome, **details)
            request_log.info("request ended", extra=about)

    async def _generate(self, request: GenerateRequest, size: int, send: Send) -> Finish:
        arrived = time.perf_counter()
        if (limits := self.fleet.limits) is None:
            with self._intake.waiting():
                limits = await self.fleet.wait_until_ready()
        began, card, epoch = time.perf_counter(), self.card, self.fleet.epoch
        job, parser = await self._intake.job_for(request, size, card, limits)
        seconds = time.perf_counter() - began
        completion = Completion(
            request, job, card.vocabulary, self.metrics, arrived, seconds, parser
        )
        return await Relay(self.fleet, epoch, self._intake, self._last_try, completion, send).run()
