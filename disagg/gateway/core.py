"""The request path that every API shares: admission, tokenization, routing and failover."""

import asyncio
import random
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial

import grpc

from disagg.common.credentials import ClusterCredentials
from disagg.common.logs import fields, request_log
from disagg.common.metrics import STAGES, GatewayMetrics
from disagg.common.rpc import CallError
from disagg.common.settings import GatewayConfig
from disagg.gateway.chat.reply_parser import ReplyParser
from disagg.gateway.completion import Completion
from disagg.gateway.errors import loggable_cause
from disagg.gateway.model_info import ModelInfo
from disagg.gateway.request_size import OBJECT_BYTES, Counts
from disagg.gateway.routing.admission import REQUEST_BYTES, Admission, Reservation
from disagg.gateway.routing.failover import FailoverStream, Send
from disagg.gateway.routing.registry import WorkerRegistry
from disagg.gateway.routing.served_model import ServedModel
from disagg.gateway.validation import MAX_ID_LENGTH, Limits, prepare, prompt_ids
from disagg.v1.inference_pb2 import FINISH_REASON_STOP, Finish, GenerateRequest
from disagg.v1.worker_pb2 import Job

# A running request's memory, in bytes, for each token, prompt logprob and stop token.
_TOKEN_BYTES, _LOGPROB_BYTES, _STOP_TOKEN_BYTES = 32, 16, 128
_OUTCOMES = {
    grpc.StatusCode.INVALID_ARGUMENT: "invalid",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "refused",
}


class GatewayCore:
    def __init__(
        self, model_info: ModelInfo | None, config: GatewayConfig, credentials: ClusterCredentials
    ) -> None:
        """A sidecar starts without model info, and gets it from the controller."""
        self.is_sidecar = model_info is None
        self._pinned = ContextVar[ServedModel | None]("model", default=None)
        self.trust_remote_code = config.trust_remote_code
        self.metrics = GatewayMetrics()
        self.fleet = WorkerRegistry(
            model_info, credentials, config.worker_wait_seconds, self.metrics.worker_restarts
        )
        self.admission, self._last_try = Admission(config), asyncio.Lock()
        self._seeds = None if config.seed is None else random.Random(config.seed)
        self.metrics.controller_connected.set_function(lambda: self.fleet.connected)

    @property
    def model_info(self) -> ModelInfo:
        """That of the current request's model."""
        if (model_info := self._model().info) is None:
            message = f"the controller at {self.fleet.controller} has not answered yet"
            raise CallError(grpc.StatusCode.UNAVAILABLE, message)
        return model_info

    @contextmanager
    def one_model(self) -> Iterator[ServedModel]:
        """Keeps the block, and the tasks that it starts, on one model even if a rollout switches
        meanwhile: its tokenizer, chat template, limits and workers."""
        model = self._model()
        token = self._pinned.set(model)
        model.requests += 1
        try:
            yield model
        finally:
            model.requests -= 1
            self._pinned.reset(token)

    async def generate(
        self,
        request: GenerateRequest,
        size: int,
        send: Send,
        on_accepted: Callable[[], None] = lambda: None,
    ) -> Finish:
        """Streams a request's responses to `send`, or raises CallError. Cancel it to abort.

        `size` is the request's size in bytes, which ByteSize would serialise it to find.
        `on_accepted` is called whenever a worker has taken the request into its queue."""
        request.request_id = request.request_id or uuid.uuid4().hex
        if self._seeds and not request.sampling.HasField("seed"):
            request.sampling.seed = self._seeds.getrandbits(64)
        outcome, details = "error", dict[str, object]()
        try:
            finish = await self._generate(request, size, send, on_accepted)
            outcome = "stop" if finish.reason == FINISH_REASON_STOP else "length"
            details = {field.name: count for field, count in finish.usage.ListFields()}
            details |= {f"{s}_seconds": round(finish.stage_seconds[s], 4) for s in STAGES}
            return finish
        except CallError as error:
            outcome = _OUTCOMES.get(error.code, "error")
            details = {"status": error.code.name, "cause": loggable_cause(error)}
            raise
        except (asyncio.CancelledError, ConnectionError):
            outcome = "cancelled"
            raise
        finally:
            self.metrics.requests.labels(outcome).inc()
            extra = fields(
                request_id=request.request_id[:MAX_ID_LENGTH], outcome=outcome, **details
            )
            request_log.info("request ended", extra=extra)

    async def tokenize(
        self, request: GenerateRequest, size: int, add_special_tokens: bool = True
    ) -> Sequence[int]:
        """The tokens of a request's prompt. Nothing is generated."""

        def work() -> Sequence[int]:
            Counts().add_json_fields(request)
            return prompt_ids(request, model_info, limits, add_special_tokens)

        with Reservation(self.admission.memory) as memory:
            memory.resize(REQUEST_BYTES + size)
            limits, model_info = await self.limits(), self.model_info
            return await self.admission.tokenize(_weight(request, size), work)

    async def limits(self) -> Limits:
        """The workers' limits. Until one has been ready, it waits in the queue."""
        if (limits := self._model().limits) is not None:
            return limits
        with self.admission.waiting():
            return await self.fleet.wait_until_ready(model=self._pinned.get())

    def _model(self) -> ServedModel:
        return self._pinned.get() or self.fleet.served

    async def _generate(
        self, request: GenerateRequest, size: int, send: Send, on_accepted: Callable[[], None]
    ) -> Finish:
        arrived = time.perf_counter()
        with Reservation(self.admission.memory) as memory, ExitStack() as stack:
            memory.resize(REQUEST_BYTES + size)
            limits, model = await self.limits(), stack.enter_context(self.one_model())
            began, model_info = time.perf_counter(), self.model_info
            tokenize = partial(_tokenize, request, model_info, limits)
            job, parser, held = await self.admission.tokenize(_weight(request, size), tokenize)
            memory.resize(memory.size + held)
            seconds = time.perf_counter() - began
            completion = Completion(
                request, job, model_info.tokenizer, self.metrics, arrived, seconds, parser
            )
            return await FailoverStream(
                self.fleet, model, self.admission, self._last_try, completion, send, on_accepted
            ).run()


def _weight(request: GenerateRequest, size: int) -> int:
    return size + OBJECT_BYTES * len(request.chat.messages)


def _tokenize(
    request: GenerateRequest, model_info: ModelInfo, limits: Limits
) -> tuple[Job, ReplyParser | None, int]:
    """The job, its parser, and an estimate of the bytes that they hold while it runs."""
    (counts := Counts()).add_json_fields(request)
    job, parser = prepare(request, model_info, limits)
    held = job.prompt_length * (_TOKEN_BYTES + _LOGPROB_BYTES * job.prompt_logprobs)
    held += 4 * len(job.grammar)
    held += _STOP_TOKEN_BYTES * len(job.stop_tokens) + OBJECT_BYTES * counts.objects
    return job, parser, held
