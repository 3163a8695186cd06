"""Prefill.Run: compute a prompt, and stream its cache to the caller as it is finished."""

import asyncio
import time
from functools import partial

import grpc

from disagg.engine.request import Admitted, Computed, Event, Failed, Route, Sampled
from disagg.rpc import CallError, aborting
from disagg.transfer import pull
from disagg.transfer.fingerprint import differences
from disagg.transfer.frames import first_token_checksum
from disagg.transfer.manifest import rows_of
from disagg.transfer.sender import Sender
from disagg.v1.worker_pb2 import FirstToken, Job, PrefillEvent, PrefillRequest
from disagg.worker.jobs import Jobs, logprobs_of


class PrefillService:
    def __init__(self, jobs: Jobs, fingerprint: dict[str, str]) -> None:
        self._jobs, self._fingerprint = jobs, fingerprint

    def add_to(self, server: grpc.aio.Server) -> None:
        # No response serializer: frames are already bytes.
        run: grpc.RpcMethodHandler[PrefillRequest, bytes]
        run = grpc.unary_stream_rpc_method_handler(self._run, PrefillRequest.FromString)
        handler = grpc.method_handlers_generic_handler("disagg.v1.Prefill", {"Run": run})
        server.add_generic_rpc_handlers([handler])

    async def _run(self, message: PrefillRequest, context: grpc.aio.ServicerContext) -> None:
        async with aborting(context):
            if different := differences(self._fingerprint, message.fingerprint):
                raise CallError(grpc.StatusCode.FAILED_PRECONDITION, f"workers differ: {different}")
            with self._jobs.open(message.job, Route.EXPORT) as (_, inbox):
                await self._stream(message.job, inbox, context)

    async def _stream(
        self, job: Job, inbox: asyncio.Queue[Event], context: grpc.aio.ServicerContext
    ) -> None:
        cache = self._jobs.thread.engine.runner.cache
        admitted = await _next_event(inbox, context)
        assert isinstance(admitted, Admitted)
        began = time.perf_counter()
        parts = rows_of(cache, admitted.pages, admitted.slot)
        sender = Sender(self._jobs.copier, parts, partial(_write, context))
        await sender.send_manifest()
        while isinstance(event := await _next_event(inbox, context), Computed):
            if inbox.empty():  # or the next event may be the first token, which should not wait
                await sender.send_pages(event.tokens // cache.layout.page_size)
        if isinstance(event, Failed):
            raise CallError(grpc.StatusCode.INTERNAL, event.reason)
        assert isinstance(event, Sampled)
        first_token = FirstToken(
            id=event.token.id,
            logprobs=logprobs_of(event.token),
            prefill_seconds=time.perf_counter() - began,
        )
        first_token.checksum = first_token_checksum(first_token, job)
        await _write(context, PrefillEvent(first_token=first_token).SerializeToString())
        await sender.send_rest()


async def _next_event(inbox: asyncio.Queue[Event], context: grpc.aio.ServicerContext) -> Event:
    """A long queue or a long step is not a stall, so the caller hears from us meanwhile."""
    while True:
        try:
            async with asyncio.timeout(pull.STALL_SECONDS / 6):
                return await inbox.get()
        except TimeoutError:
            await _write(context, PrefillEvent().SerializeToString())


async def _write(context: grpc.aio.ServicerContext, message: bytes) -> None:
    """Raises TimeoutError if the caller has stopped reading, which frees the cache."""
    async with asyncio.timeout(pull.STALL_SECONDS):
        await context.write(message)
