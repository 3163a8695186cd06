"""The prefill worker's service: computes a prompt, and announces its KV cache as it is written."""

import asyncio
import time

import grpc

from disagg.common.rpc import ACCEPTED, CallError, aborting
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
from disagg.kv_transfer.checksum import EventChecksum
from disagg.kv_transfer.manifest import CacheLocation, manifest_of
from disagg.kv_transfer.sending import next_event, read_request, until_closed, write
from disagg.v1.worker_pb2 import FirstToken, Pool, PrefillEvent, PrefillRequest, Ready
from disagg.worker.jobs import Jobs, logprobs_of, prompt_logprobs_of
from disagg.worker.peers import Peers

# Layers are announced once they amount to about this much.
ANNOUNCED_BYTES = 5 << 20
# After the first token. A copy from mapped memory ends well within it, and so spares a round trip.
HELD_SECONDS = 0.03


class PrefillService:
    def __init__(
        self, jobs: Jobs, fingerprint: dict[str, str], pools: list[Pool], peers: Peers
    ) -> None:
        self._peers = peers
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
            message = await read_request(context, self._fingerprint)
            job, borrowed = message.job, 0
            grammar_state = await self._jobs.grammars.state_for(job)
            if message.peer_address:
                self._jobs.check(job, Route.EXPORT)
                borrowed = await self._peers.borrow_for(job, message.peer_address)
            opened = self._jobs.open(job, Route.EXPORT, grammar_state, borrowed_pages=borrowed)
            with opened as (request, inbox):
                await context.send_initial_metadata([(ACCEPTED, "1")])
                await self._stream(message, request, inbox, context)
                await until_closed(context)

    async def _stream(
        self,
        message: PrefillRequest,
        request: Request,
        inbox: asyncio.Queue[Event],
        context: grpc.aio.ServicerContext,
    ) -> None:
        arrived = time.monotonic()
        layout, checksum = self._runner.cache.layout, EventChecksum(message)
        admitted = await next_event(inbox, context)
        assert isinstance(admitted, Admitted)
        began, have = time.perf_counter(), message.have_pages
        location = CacheLocation(admitted.pages[have:], admitted.slot, have)
        manifest = manifest_of(layout, location, self._pools, admitted.cached_tokens)
        await write(context, checksum.encode(PrefillEvent(manifest=manifest)))

        ready = Ready(pages=admitted.cached_tokens // layout.page_size)
        if ready.pages > have:
            await write(context, checksum.encode(PrefillEvent(ready=ready)))
        while not isinstance(event := await next_event(inbox, context), Sampled | Failed):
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
            await write(context, checksum.encode(PrefillEvent(ready=ready)))
        if isinstance(event, Failed):
            raise CallError(grpc.StatusCode.INTERNAL, event.reason)
        held_until = self._jobs.held_until[request] = time.monotonic() + HELD_SECONDS
        scores = request.prompt_logprobs
        first_token = FirstToken(
            id=event.token.id,
            logprobs=logprobs_of(event.token),
            prompt_logprobs=await asyncio.to_thread(prompt_logprobs_of, scores) if scores else None,
            prefill_seconds=time.perf_counter() - began,
            held_seconds=held_until - arrived,
        )
        await write(context, checksum.encode(PrefillEvent(first_token=first_token)))
