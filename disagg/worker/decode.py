"""Decode.Generate: reserve cache, pull the prompt's from a prefill worker, and stream tokens."""

import asyncio
import logging
import time

import grpc

from disagg.engine.request import Admitted, Event, Failed, Request, Route, Sampled
from disagg.rpc import ACCEPTED, CallError, Channels, aborting
from disagg.transfer.errors import TransferError
from disagg.transfer.manifest import rows_of
from disagg.transfer.pull import pull
from disagg.transfer.receiver import Receiver
from disagg.v1.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_UNSPECIFIED,
)
from disagg.v1.worker_pb2 import DecodeEvent, DecodeRequest, FirstToken, PrefillRequest
from disagg.worker.jobs import Jobs, logprobs_of

log = logging.getLogger(__name__)

MOST_TOKENS_A_MESSAGE = 256  # with every alternative's log-probability, about 2 MiB

_FINISH = {
    None: FINISH_REASON_UNSPECIFIED,
    "stop": FINISH_REASON_STOP,
    "length": FINISH_REASON_LENGTH,
}


class DecodeService:
    def __init__(self, jobs: Jobs, fingerprint: dict[str, str], peers: Channels) -> None:
        self._jobs, self._fingerprint, self._peers = jobs, fingerprint, peers
        self._engine = jobs.thread.engine

    async def Generate(self, message: DecodeRequest, context: grpc.aio.ServicerContext) -> None:
        route = Route.IMPORT if message.prefill_address else Route.LOCAL
        async with aborting(context):
            with self._jobs.open(message.job, route, message.accepted_before) as (request, inbox):
                await context.send_initial_metadata([(ACCEPTED, "1")])
                admitted = await inbox.get()
                assert isinstance(admitted, Admitted)
                first_token = None
                if route is Route.IMPORT:
                    first_token, report = await self._import(message, request, admitted, context)
                    if not report.finish:
                        self._jobs.thread.resume(request, report.transferred_tokens, first_token)
                    await context.write(report)
                    if report.finish:
                        return
                await _stream(inbox, context, prefilling=first_token is None)

    async def _import(
        self,
        message: DecodeRequest,
        request: Request,
        admitted: Admitted,
        context: grpc.aio.ServicerContext,
    ) -> tuple[int | None, DecodeEvent]:
        """Forward the first token as soon as it arrives, and return it with a report. If no
        hand-over succeeds, the report counts no tokens, so the prompt is computed here instead."""
        metrics, report = self._engine.metrics, DecodeEvent()
        first_token, first_token_at = None, 0.0

        async def forward(token: FirstToken) -> None:
            nonlocal first_token, first_token_at
            if first_token is not None:
                return  # a retry: the client has this token, and the cache does not depend on it
            if token.id >= self._engine.runner.model.vocab_size:
                raise TransferError("corrupt", "the first token is outside the vocabulary")
            first_token, first_token_at = token.id, time.perf_counter()
            report.finish = _FINISH[request.finish_after(token.id, request.output_length + 1)]
            event = DecodeEvent(token_ids=[token.id], prefill_seconds=token.prefill_seconds)
            if token.HasField("logprobs"):
                event.logprobs.append(token.logprobs)
            await context.write(event)

        parts = rows_of(self._engine.runner.cache, admitted.pages, admitted.slot)
        asked = PrefillRequest(job=message.job, fingerprint=self._fingerprint)
        moved, address = metrics.transfer_bytes.labels("grpc"), message.prefill_address
        for may_retry in (True, False):
            try:
                receiver = Receiver(self._jobs.copier, parts, message.job, moved)
                await pull(self._peers.to(address), asked, receiver, forward)
                report.transferred_tokens = len(request.tokens)
                break
            except TransferError as error:
                metrics.transfer_failures.labels(error.reason).inc()
                if error.reason == "mismatch":
                    raise CallError(grpc.StatusCode.FAILED_PRECONDITION, str(error)) from None
                # Damage says nothing against the sender; any other failure would only repeat.
                again = address if error.reason == "corrupt" else ""
                address = (message.spare_prefill_address or again) if may_retry else ""
                plan = f"trying {address}" if address else "prefilling here"
                log.warning("request %r: %s; %s", message.job.request_id, error, plan)
                if not address or report.finish:
                    break
        if first_token is not None:
            report.transfer_seconds = time.perf_counter() - first_token_at
        return first_token, report


async def _stream(
    inbox: asyncio.Queue[Event], context: grpc.aio.ServicerContext, prefilling: bool
) -> None:
    """Tokens that pile up while a message is written go out together in the next."""
    began, message = time.perf_counter(), DecodeEvent()
    while True:
        event = await inbox.get()
        if isinstance(event, Sampled):
            message.token_ids.append(event.token.id)
            if logprobs := logprobs_of(event.token):
                message.logprobs.append(logprobs)
            message.finish = _FINISH[event.finish]
            if prefilling:
                message.prefill_seconds, prefilling = time.perf_counter() - began, False
        last = message.finish or isinstance(event, Failed)
        full = len(message.token_ids) == MOST_TOKENS_A_MESSAGE
        if message.token_ids and (inbox.empty() or full or last):
            await context.write(message)
            if message.finish:
                return
            message = DecodeEvent()
        if isinstance(event, Failed):
            raise CallError(grpc.StatusCode.INTERNAL, event.reason)
