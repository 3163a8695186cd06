"""The decode worker's service: allocates KV cache, pulls the prompt's, and streams tokens."""

import asyncio
import logging
import time

import grpc

from disagg.common.logs import fields
from disagg.common.metrics import Transport
from disagg.common.rpc import ACCEPTED, CallError, aborting
from disagg.engine.request import Admitted, Event, Failed, Request, Route, Sampled
from disagg.kv_transfer.errors import TransferError
from disagg.kv_transfer.manifest import CacheLocation
from disagg.kv_transfer.pull import gather_replicas, pull
from disagg.v1.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_UNSPECIFIED,
)
from disagg.v1.worker_pb2 import DecodeEvent, DecodeRequest, FirstToken, PrefillRequest
from disagg.worker.jobs import Jobs, logprobs_of, prompt_logprobs_of
from disagg.worker.rank import Rank
from disagg.worker.rank_clients import RankClients

log = logging.getLogger(__name__)

MOST_TOKENS_A_MESSAGE = 256  # with every alternative's log-probability, about 2 MiB

_FINISH = {
    None: FINISH_REASON_UNSPECIFIED,
    "stop": FINISH_REASON_STOP,
    "length": FINISH_REASON_LENGTH,
}


class DecodeService:
    def __init__(self, jobs: Jobs, rank: Rank, ranks: RankClients, local_below: int | str) -> None:
        self._jobs, self._rank, self._rank_clients = jobs, rank, ranks
        self._engine, self._local_below = jobs.thread.engine, local_below
        self._page_size = self._engine.runner.cache.layout.page_size

    async def Generate(self, message: DecodeRequest, context: grpc.aio.ServicerContext) -> None:
        route = Route.IMPORT if message.prefill_address else Route.LOCAL
        async with aborting(context):
            grammar_state = await self._jobs.grammars.state_for(message.job)
            job = self._jobs.open(
                message.job,
                route,
                grammar_state,
                message.accepted_before,
                self._local_from(message),
            )
            with job as (request, inbox):
                await context.send_initial_metadata([(ACCEPTED, "1")])
                admitted = await inbox.get()
                assert isinstance(admitted, Admitted)
                if not admitted.importing:
                    return await _stream(request, inbox, context, DecodeEvent(), admitted)
                first_token, report = await self._import(message, request, admitted, context)
                if report.finish:
                    return await context.write(report)
                computed = len(request.tokens) if report.transferred_tokens else 0
                self._jobs.thread.resume(request, computed, first_token)
                prefilling = admitted if first_token is None else None
                await _stream(request, inbox, context, report, prefilling)

    def _local_from(self, message: DecodeRequest) -> int:
        """The fewest cached tokens with which the rest of this prompt is computed here."""
        length = len(message.job.tokens)
        if isinstance(self._local_below, int):
            return length - self._local_below + 1
        # Prefilling here delays every reply that is running. So it must be a trifle, or a single
        # step that spares work, or spare half the work.
        there = length - message.prefill_cached_tokens
        most_here = max(self._page_size, min(there - 1, self._engine.chunk_size), there // 2)
        return max(length - most_here, 1)

    async def _import(
        self,
        message: DecodeRequest,
        request: Request,
        admitted: Admitted,
        context: grpc.aio.ServicerContext,
    ) -> tuple[int | None, DecodeEvent]:
        """Runs the KV transfer, forwarding the first token as soon as it arrives. Returns that
        token and a report, which counts no tokens if the transfer failed and the prompt must be
        prefilled here."""
        metrics, report = self._engine.metrics, DecodeEvent()
        first_token, first_token_at = None, 0.0

        async def forward(token: FirstToken, cached_tokens: int) -> None:
            nonlocal first_token, first_token_at
            if first_token is not None:
                return  # a retry: the client has this token, and the cache does not depend on it
            if token.id >= self._engine.runner.model.vocab_size:
                raise TransferError("corrupt", "the first token is outside the vocabulary")
            first_token, first_token_at = token.id, time.perf_counter()
            report.finish = _FINISH[request.finish_after(token.id, request.output_length + 1)]
            event = DecodeEvent(token_ids=[token.id], prefill_seconds=token.prefill_seconds)
            event.cached_tokens = cached_tokens
            if token.HasField("logprobs"):
                event.logprobs.append(token.logprobs)
            if token.HasField("prompt_logprobs"):
                event.prompt_logprobs.CopyFrom(token.prompt_logprobs)
            await context.write(event)

        have, address = admitted.cached_tokens // self._page_size, message.prefill_address
        location = CacheLocation(admitted.pages[have:], admitted.slot, have)
        asked = PrefillRequest(job=message.job, fingerprint=self._rank.fingerprint, have_pages=have)
        senders, rank_receivers = self._rank.senders, self._rank_clients.rank_receivers
        for may_retry in (True, False):
            try:
                await pull(
                    senders, rank_receivers, address, asked, location, self._count_moved, forward
                )
                if (pools := self._rank_clients.pools) and not report.finish:
                    await gather_replicas(senders, rank_receivers, pools, location)
                report.transferred_tokens = len(request.tokens) - admitted.cached_tokens
                break
            except TransferError as error:
                metrics.transfer_failures.labels(error.reason).inc()
                if error.reason == "mismatch":
                    raise CallError(grpc.StatusCode.FAILED_PRECONDITION, str(error)) from None
                # Damage says nothing against the sender; any other failure would only repeat.
                again = address if error.reason == "corrupt" else ""
                address = (message.spare_prefill_address or again) if may_retry else ""
                plan = f"trying {address}" if address else "prefilling here"
                about = fields(request_id=message.job.request_id, reason=error.reason)
                log.warning("%s; %s", error, plan, extra=about)
                if not address or report.finish:
                    break
        if first_token is not None:
            report.transfer_seconds = time.perf_counter() - first_token_at
        return first_token, report

    def _count_moved(self, transport: Transport, count: int) -> None:
        self._engine.metrics.transfer_bytes.labels(transport).inc(count)


async def _stream(
    request: Request,
    inbox: asyncio.Queue[Event],
    context: grpc.aio.ServicerContext,
    message: DecodeEvent,
    prefilling: Admitted | None,
) -> None:
    """Streams a request's tokens, starting in `message`. Those that arrive during a write go out
    together in the next. `prefilling` is given if the first token is yet to come."""
    began = time.perf_counter()
    while True:
        event = await inbox.get()
        if isinstance(event, Admitted) and prefilling:
            prefilling = event
        if isinstance(event, Sampled):
            message.token_ids.append(event.token.id)
            if logprobs := logprobs_of(event.token):
                message.logprobs.append(logprobs)
            message.finish = _FINISH[event.finish]
            if prefilling:
                message.prefill_seconds = time.perf_counter() - began
                message.cached_tokens, prefilling = prefilling.cached_tokens, None
                if scores := prompt_logprobs_of(request):
                    message.prompt_logprobs.CopyFrom(scores)
        last = message.finish or isinstance(event, Failed)
        full = len(message.token_ids) == MOST_TOKENS_A_MESSAGE
        if message.token_ids and (inbox.empty() or full or last):
            await context.write(message)
            if message.finish:
                return
            message = DecodeEvent()
        if isinstance(event, Failed):
            raise CallError(grpc.StatusCode.INTERNAL, event.reason)
