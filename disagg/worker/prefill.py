"""The prefill worker's service: computes a prompt, and announces its KV cache as it is written."""

import asyncio
import time

import grpc

from disagg.common.rpc import CallError, aborting
from disagg.engine.request import (
    Admitted,
    Computed,
    Event,
    Failed,
    LayersLaunched,
    Request,
    Route,
    Sampled,
)
from disagg.kv_transfer import errors
from disagg.kv_transfer.checksum import EventChecksum
from disagg.kv_transfer.fingerprint import differences
from disagg.kv_transfer.manifest import CacheLocation, manifest_of
from disagg.v1.worker_pb2 import FirstToken, Pool, PrefillEvent, PrefillRequest, Ready
from disagg.worker.jobs import Jobs, logprobs_of, prompt_logprobs_of

# Layers are announced once they amount to about this much.
ANNOUNCED_BYTES = 5 << 20
# After the first token. A copy from mapped memory ends well within it, and so spares a round trip.
HELD_SECONDS = 0.03


class PrefillService:
    def __init__(self, jobs: Jobs, fingerprint: dict[str, str], pools: list[Pool]) -> None:
        self._jobs, self._fingerprint, self._pools = jobs, fingerprint, pools
        self._runner = jobs.thread.engine.runner

    def add_to(self, server: grpc.aio.Server) -> None:
        # No response serializer: checksummed events are already bytes.
        run: grpc.RpcMethodHandler[PrefillRequest, bytes]
        run = grpc.stream_stream_rpc_method_handler(self._run, PrefillRequest.FromString)
        handler = grpc.method_handlers_generic_handler("disagg.v1.Prefill", {"Run": run})
        server.add_generic_rpc_handlers([handler])

    async def _run(self, _: object, context: grpc.aio.ServicerContext) -> None:
        async with aborting(context):
            if (message := await _read(context)) is None:
                raise CallError(grpc.StatusCode.INVALID_ARGUMENT, "the call has no request")
            if different := differences(self._fingerprint, message.fingerprint):
                raise CallError(grpc.StatusCode.FAILED_PRECONDITION, f"workers differ: {different}")
            grammar_state = await self._jobs.grammars.state_for(message.job)
            with self._jobs.open(message.job, Route.EXPORT, grammar_state) as (request, inbox):
                await self._stream(message, request, inbox, context)
                while await _read(context) is not None:
                    pass

    async def _stream(
        self,
        message: PrefillRequest,
        request: Request,
        inbox: asyncio.Queue[Event],
        context: grpc.aio.ServicerContext,
    ) -> None:
        arrived = time.monotonic()
        layout, checksum = self._runner.cache.layout, EventChecksum(message)
        admitted = await _next_event(inbox, context)
        assert isinstance(admitted, Admitted)
        began, have = time.perf_counter(), message.have_pages
        location = CacheLocation(admitted.pages[have:], admitted.slot, have)
        manifest = manifest_of(layout, location, self._pools, admitted.cached_tokens)
        await _write(context, checksum.encode(PrefillEvent(manifest=manifest)))

        ready = Ready(pages=admitted.cached_tokens // layout.page_size)
        if ready.pages > have:
            await _write(context, checksum.encode(PrefillEvent(ready=ready)))
        while not isinstance(event := await _next_event(inbox, context), Sampled | Failed):
            if len(request.tokens) > len(message.job.tokens):
                continue  # the first token is behind this event, and should not wait
            if isinstance(event, Computed):
                ready.pages = event.tokens // layout.page_size
            elif isinstance(event, LayersLaunched):
                pages_left = len(admitted.pages) - max(ready.pages, have)
                share = (event.layers - ready.layers) / self._runner.model.layer_count
                if share * (pages_left * layout.page_bytes + layout.slot_bytes) < ANNOUNCED_BYTES:
                    continue
                await asyncio.to_thread(event.wait)
                ready.layers = event.layers
            await _write(context, checksum.encode(PrefillEvent(ready=ready)))
        if isinstance(event, Failed):
            raise CallError(grpc.StatusCode.INTERNAL, event.reason)
        held_until = self._jobs.held_until[request] = time.monotonic() + HELD_SECONDS
        first_token = FirstToken(
            id=event.token.id,
            logprobs=logprobs_of(event.token),
            prompt_logprobs=prompt_logprobs_of(request),
            prefill_seconds=time.perf_counter() - began,
            held_seconds=held_until - arrived,
        )
        await _write(context, checksum.encode(PrefillEvent(first_token=first_token)))


async def _next_event(inbox: asyncio.Queue[Event], context: grpc.aio.ServicerContext) -> Event:
    """Waits for an event, with heartbeats to the caller: a long queue or step is not a stall."""
    while True:
        try:
            async with asyncio.timeout(errors.STALL_SECONDS / 6):
                return await inbox.get()
        except TimeoutError:
            await _write(context, b"")


async def _read(context: grpc.aio.ServicerContext) -> PrefillRequest | None:
    """Reads a message, or None once the caller has closed. A silent caller loses the KV cache."""
    try:
        async with asyncio.timeout(errors.STALL_SECONDS):
            message = await context.read()
    except TimeoutError:
        raise CallError(grpc.StatusCode.DEADLINE_EXCEEDED, "the caller fell silent") from None
    return message if isinstance(message, PrefillRequest) else None


async def _write(context: grpc.aio.ServicerContext, message: bytes) -> None:
    """Writes a message. If the caller stops reading, a TimeoutError frees the KV cache."""
    async with asyncio.timeout(errors.STALL_SECONDS):
        await context.write(message)
