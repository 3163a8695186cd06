"""The decode worker's service: allocates KV cache, pulls the prompt's, and streams tokens."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

import grpc

from disagg.common.logs import fields
from disagg.common.metrics import Transport
from disagg.common.rpc import ACCEPTED, CallError, aborting
from disagg.engine.request import Admitted, Event, Failed, Request, Route, Sampled
from disagg.kv_transfer.errors import TransferError
from disagg.kv_transfer.manifest import CacheLocation
from disagg.kv_transfer.pull import first_token_only, gather_replicas, pull
from disagg.v1.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_UNSPECIFIED,
)
from disagg.v1.worker_pb2 import DecodeEvent, DecodeRequest, FirstToken, PrefillRequest
from disagg.worker.jobs import Jobs, logprobs_of, prompt_logprobs_of
from disagg.worker.peers import Peers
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
    def __init__(
        self, jobs: Jobs, rank: Rank, ranks: RankClients, peers: Peers, local_below: int | str
    ) -> None:
        self._jobs, self._rank, self._rank_clients, self._peers = jobs, rank, ranks, peers
        self._engine, self._local_below = jobs.thread.engine, local_below
        self._page_size = self._engine.runner.cache.layout.page_size

    async def Generate(self, message: DecodeRequest, context: grpc.aio.ServicerContext) -> None:
        job, accepted = message.job, False

        async def accept() -> None:
            nonlocal accepted
            if not accepted:
                accepted = True
                await context.send_initial_metadata([(ACCEPTED, "1")])

        async with aborting(context):
            if self._needs_no_slot(message):
                if event := await self._relay(message, accept):
                    await accept()
                    return await context.write(event)
                message.prefill_address = ""
            route = Route.IMPORT if message.prefill_address else Route.LOCAL
            grammar_state = await self._jobs.grammars.state_for(job)
            admit, borrowed = message.accepted_before or accepted, 0
            if self._borrows(message):
                self._jobs.check(job, route, admit)
                borrowed = await self._peers.borrow_for(job, message.peer_address)
            local_from = self._local_from(message)
            opened = self._jobs.open(job, route, grammar_state, admit, local_from, borrowed)
            with opened as (request, inbox):
                await accept()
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

    def _needs_no_slot(self, message: DecodeRequest) -> bool:
        """Whether the prefill worker's token ends the request, and it is no quicker to run here."""
        job = message.job
        if not message.prefill_address or len(job.tokens) + 1 != job.prompt_length + job.max_tokens:
            return False
        scheduler = self._engine.scheduler
        if self._jobs.thread.open_requests >= scheduler.slots.capacity or scheduler.waiting:
            return True
        return self._peers.cached_tokens(job) < self._local_from(message)

    async def _relay(
        self, message: DecodeRequest, on_taken: Callable[[], Awaitable[None]]
    ) -> DecodeEvent | None:
        """The only token of a request, from a prefill worker. None if none gave it."""
        job = message.job
        self._jobs.check(job, Route.IMPORT, accepted_before=True)  # it takes no place in our queue
        self._jobs.relayed += 1
        try:
            for address in filter(None, (message.prefill_address, message.spare_prefill_address)):
                try:
                    asked = self._prefill_request(message, address, 0)
                    token, cached = await first_token_only(
                        self._rank.senders, address, asked, on_taken
                    )
                    event = self._first_event(token, cached)
                except TransferError as error:
                    self._note_failure(error, job.request_id, "trying elsewhere")
                else:
                    event.finish = _FINISH["stop" if token.id in job.stop_tokens else "length"]
                    return event
        finally:
            self._jobs.relayed -= 1
        return None

    def _borrows(self, message: DecodeRequest) -> bool:
        """Whether to pull the peer's prefix here, and not through the prefill worker."""
        if not (message.peer_address and message.prefill_address):
            return bool(message.peer_address)
        return bool(
            message.prefill_peer_address
        ) and message.peer_cached_tokens >= self._local_from(message)

    def _local_from(self, message: DecodeRequest) -> int:
        """The fewest cached tokens with which the rest of this prompt is computed here."""
        length = len(message.job.tokens)
        if isinstance(self._local_below, int):
            return length - self._local_below + 1
        # Prefilling here delays every reply that is running. So it must be a trifle, or a single
        # step that spares work, or spare half the work.
        there = length - message.prefill_cached_tokens
        most_here = max(self._page_size, min(there - 1, self._engine.chunk_size), there // 2)
        if message.prefill_peer_address:  # that worker can pull the prefix, and lacks little then
            most_here = min(most_here, max(self._page_size, self._engine.chunk_size))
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
        report = DecodeEvent()
        first_token, first_token_at = None, 0.0

        async def forward(token: FirstToken, cached_tokens: int) -> None:
            nonlocal first_token, first_token_at
            if first_token is not None:
                return  # a retry: the client has this token, and the cache does not depend on it
            event = self._first_event(token, cached_tokens)
            first_token, first_token_at = token.id, time.perf_counter()
            report.finish = _FINISH[request.finish_after(token.id, request.output_length + 1)]
            await context.write(event)

        have, address = admitted.cached_tokens // self._page_size, message.prefill_address
        location = CacheLocation(admitted.pages[have:], admitted.slot, have)
        senders, rank_receivers = self._rank.senders, self._rank_clients.rank_receivers
        for may_retry in (True, False):
            asked = self._prefill_request(message, address, have)
            try:
                await pull(
                    senders, rank_receivers, address, asked, location, self._count_moved, forward
                )
                if not report.finish:
                    pools = self._rank_clients.pools
                    await gather_replicas(senders, rank_receivers, pools, location)
                report.transferred_tokens = len(request.tokens) - admitted.cached_tokens
                break
            except TransferError as error:
                # Damage says nothing against the sender; any other failure would only repeat.
                again = address if error.reason == "corrupt" else ""
                address = (message.spare_prefill_address or again) if may_retry else ""
                plan = f"trying {address}" if address else "prefilling here"
                self._note_failure(error, message.job.request_id, plan)
                if not address or report.finish:
                    break
        if first_token is not None:
            report.transfer_seconds = time.perf_counter() - first_token_at
        return first_token, report

    def _prefill_request(self, message: DecodeRequest, address: str, have: int) -> PrefillRequest:
        peer = message.prefill_peer_address if address == message.prefill_address else ""
        return PrefillRequest(
            job=message.job, fingerprint=self._rank.fingerprint, have_pages=have, peer_address=peer
        )

    def _first_event(self, token: FirstToken, cached_tokens: int) -> DecodeEvent:
        if token.id >= self._engine.runner.model.vocab_size:
            raise TransferError("corrupt", "the first token is outside the vocabulary")
        event = DecodeEvent(token_ids=[token.id], prefill_seconds=token.prefill_seconds)
        event.cached_tokens = cached_tokens
        if token.HasField("logprobs"):
            event.logprobs.append(token.logprobs)
        if token.HasField("prompt_logprobs"):
            event.prompt_logprobs.CopyFrom(token.prompt_logprobs)
        return event

    def _note_failure(self, error: TransferError, request_id: str, plan: str) -> None:
        """Counts and logs a failed KV transfer. Workers that differ fail the request."""
        self._engine.metrics.transfer_failures.labels(error.reason).inc()
        if error.reason == "mismatch":
            raise CallError(grpc.StatusCode.FAILED_PRECONDITION, str(error)) from None
        about = fields(request_id=request_id, reason=error.reason)
        log.warning("%s; %s", error, plan, extra=about)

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
                if request.prompt_logprobs:
                    scores = await asyncio.to_thread(prompt_logprobs_of, request.prompt_logprobs)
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
