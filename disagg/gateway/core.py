"""A request's way through the gateway, whichever front it came in by."""

import asyncio
import time
import uuid

import grpc

from disagg.common.credentials import ClusterCredentials
from disagg.common.logs import fields, request_log
from disagg.common.metrics import STAGES, GatewayMetrics
from disagg.common.rpc import CallError
from disagg.common.settings import GatewayConfig
from disagg.gateway.completion import Completion
from disagg.gateway.model_info import ModelInfo
from disagg.gateway.routing.admission import Admission
from disagg.gateway.routing.failover import FailoverStream, Send
from disagg.gateway.routing.registry import WorkerRegistry
from disagg.gateway.validation import MAX_NAME_LENGTH
from disagg.v1.inference_pb2 import FINISH_REASON_STOP, Finish, GenerateRequest

_OUTCOMES = {
    grpc.StatusCode.INVALID_ARGUMENT: "invalid",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "refused",
}


class GatewayCore:
    def __init__(
        self, model_info: ModelInfo | None, config: GatewayConfig, credentials: ClusterCredentials
    ) -> None:
        """A sidecar starts with no card, and is given the controller's."""
        self.is_sidecar, self._model_info, self.metrics = (
            model_info is None,
            model_info,
            GatewayMetrics(),
        )
        self.fleet = WorkerRegistry(
            credentials, config.worker_wait_seconds, self.metrics.worker_restarts
        )
        self._admission, self._last_try = Admission(config.max_queue), asyncio.Lock()
        self.metrics.controller_connected.set_function(lambda: self.fleet.connected)

    @property
    def model_info(self) -> ModelInfo:
        if self._model_info is None:
            message = f"the controller at {self.fleet.controller} has not answered yet"
            raise CallError(grpc.StatusCode.UNAVAILABLE, message)
        return self._model_info

    def adopt(self, model_info: ModelInfo) -> None:
        self._model_info = model_info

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
            about = fields(
                request_id=request.request_id[:MAX_NAME_LENGTH], outcome=outcome, **details
            )
            request_log.info("request ended", extra=about)

    async def _generate(self, request: GenerateRequest, size: int, send: Send) -> Finish:
        arrived = time.perf_counter()
        if (limits := self.fleet.limits) is None:
            with self._admission.waiting():
                limits = await self.fleet.wait_until_ready()
        began, model_info, epoch = time.perf_counter(), self.model_info, self.fleet.epoch
        job, parser = await self._admission.job_for(request, size, model_info, limits)
        seconds = time.perf_counter() - began
        completion = Completion(
            request, job, model_info.tokenizer, self.metrics, arrived, seconds, parser
        )
        return await FailoverStream(
            self.fleet, epoch, self._admission, self._last_try, completion, send
        ).run()
