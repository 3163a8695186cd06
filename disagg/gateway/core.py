"""A request's way through the gateway, whichever front it came in by."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

import grpc

from disagg.gateway.card import ModelCard
from disagg.gateway.completion import Completion
from disagg.gateway.fleet_view import WORKER_WAIT_SECONDS, FleetView
from disagg.gateway.validation import make_job
from disagg.metrics import GatewayMetrics
from disagg.rpc import ACCEPTED, CallError
from disagg.v1.controller_pb2 import Member
from disagg.v1.inference_pb2 import FINISH_REASON_STOP, Finish, GenerateRequest, GenerateResponse
from disagg.v1.worker_pb2 import DecodeEvent, DecodeRequest
from disagg.v1.worker_pb2_grpc import DecodeStub

log = logging.getLogger(__name__)

MOST_MIGRATIONS = 3

Send = Callable[[GenerateResponse], Awaitable[None]]

_WORKER_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
_OUTCOMES = {
    grpc.StatusCode.INVALID_ARGUMENT: "invalid",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "refused",
}


class Core:
    def __init__(self, card: ModelCard) -> None:
        self.card, self.metrics = card, GatewayMetrics()
        self.fleet = FleetView(self.metrics.worker_restarts)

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
        limits = self.fleet.limits or await self.fleet.wait_until_ready()
        began = time.perf_counter()
        job = await asyncio.to_thread(make_job, request, self.card, limits)
        completion = Completion(
            request, job, self.card.vocabulary, self.metrics, arrived, time.perf_counter() - began
        )
        placed_at = time.monotonic()
        while (reason := completion.due_finish()) is None:
            while (decoder := self.fleet.pick("decode")) is None:
                await self.fleet.wait_until_ready()
            try:
                return await self._relay(decoder, completion, send)
            except grpc.aio.AioRpcError as error:
                if error.code() not in _WORKER_LOST:
                    raise CallError(error.code(), error.details() or error.code().name) from None
                self.fleet.suspect(decoder)
                if ACCEPTED in (error.initial_metadata() or ()):
                    self._migrate(completion, decoder)
                    placed_at = time.monotonic()
                elif time.monotonic() - placed_at > WORKER_WAIT_SECONDS:
                    raise CallError(
                        grpc.StatusCode.UNAVAILABLE, "no decode worker answers"
                    ) from None
        response = completion.accept(DecodeEvent(finish=reason))
        await send(response)
        return response.finish

    async def _relay(self, decoder: Member, completion: Completion, send: Send) -> Finish:
        """Run what is left of the job on one decode worker."""
        load, prefiller = self.fleet.load, self.fleet.pick("prefill")
        prompt_load = {prefiller.id: len(completion.job.tokens)} if prefiller else {}
        call = DecodeStub(self.fleet.channels.to(decoder.endpoint.address)).Generate(
            DecodeRequest(
                job=completion.job, prefill_address=prefiller.endpoint.address if prefiller else ""
            )
        )
        load.update({decoder.id: 1, **prompt_load})
        try:
            async for event in call:
                load.subtract(prompt_load)
                prompt_load.clear()
                response = completion.accept(event)
                if response.HasField("finish"):
                    call.cancel()  # after a stop string, the worker is still generating
                    await send(response)
                    return response.finish
                if response.token_ids:
                    await send(response)
            raise CallError(grpc.StatusCode.INTERNAL, f"{decoder.id} ended the stream early")
        finally:
            call.cancel()
            load.subtract({decoder.id: 1, **prompt_load})

    def _migrate(self, completion: Completion, decoder: Member) -> None:
        """A request that keeps losing its worker may be what kills them."""
        if completion.usage.migrations == MOST_MIGRATIONS:
            message = f"the request lost {MOST_MIGRATIONS + 1} workers"
            raise CallError(grpc.StatusCode.UNAVAILABLE, message)
        log.warning("request %r: lost %s; moving it", completion.job.request_id, decoder.id)
        completion.usage.migrations += 1
        self.metrics.migrations.inc()
