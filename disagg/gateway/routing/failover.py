"""Request failover: streams a request from a decode worker, and migrates it if that fails."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

import grpc

from disagg.common import rpc
from disagg.common.logs import fields
from disagg.gateway import tracing
from disagg.gateway.completion import Completion
from disagg.gateway.routing.admission import Admission
from disagg.gateway.routing.prefix_router import NOTHING_CACHED
from disagg.gateway.routing.registry import WorkerRegistry
from disagg.gateway.routing.served_model import ServedModel
from disagg.v1.controller_pb2 import Member
from disagg.v1.inference_pb2 import Finish, GenerateResponse
from disagg.v1.worker_pb2 import DecodeEvent, DecodeRequest
from disagg.v1.worker_pb2_grpc import DecodeStub

log = logging.getLogger(__name__)

# A request that loses this many workers in a row may be what kills them, and is failed.
MAX_FAILURES = 4
# Its count of failures is reset once a worker gives it this many tokens.
TOKENS_TO_RESET = 8
# A client that reads nothing for this long loses its KV cache, and resumes when it reads again.
PAUSE_SECONDS = 5.0

Send = Callable[[GenerateResponse], Awaitable[None]]


class FailoverStream:
    """One request's stream, resumed on another decode worker of its model when its worker fails.

    A request that crashes workers fails its whole batch each time. The `last_try` lock makes those
    requests take their last tries one at a time, so that the harmless ones survive."""

    def __init__(
        self,
        fleet: WorkerRegistry,
        model: ServedModel,
        admission: Admission,
        last_try: asyncio.Lock,
        completion: Completion,
        send: Send,
        on_accepted: Callable[[], None],
    ) -> None:
        self._fleet, self._admission, self._last_try = fleet, admission, last_try
        self._model, self._completion, self._send = model, completion, send
        self._on_accepted = on_accepted
        self._failures, self._accepted, self._holds_lock = 0, False, False
        self._waiting_since = time.monotonic()
        self._hashes: list[bytes] = []  # of the job's pages, as far as they have been needed
        self._page_ids: list[int] = []
        self._cached = NOTHING_CACHED
        self._refusals: dict[str, rpc.CallError] = {}  # by the id of a worker that had no room

    async def run(self) -> Finish:
        while (reason := self._completion.due_finish()) is None:
            decoder = await self._pick_decoder()
            try:
                if (finish := await self._stream_from(decoder)) is not None:
                    return finish
                self._accepted, self._waiting_since = True, time.monotonic()
            except grpc.aio.AioRpcError as error:
                self._recover(decoder, error)
            finally:
                self._unlock()
        response = self._completion.accept(DecodeEvent(finish=reason))
        await self._send(response)
        return response.finish

    async def _pick_decoder(self) -> Member:
        """Waits for a decode worker. `last_try` is never held while waiting for it or a client."""
        while True:
            if not self._fleet.can_serve(self._model):
                with contextlib.nullcontext() if self._accepted else self._admission.waiting():
                    waited = time.monotonic() - self._waiting_since
                    await self._fleet.wait_until_ready(waited, self._model)
            if self._failures == MAX_FAILURES - 1:
                self._holds_lock = await self._last_try.acquire()
                self._waiting_since = time.monotonic()
            router, job = self._fleet.router, self._completion.job
            self._page_ids = router.page_ids(job, self._hashes)
            reusable = self._page_ids[: router.reusable_pages(job)]
            self._cached = self._fleet.cached(reusable, self._model)
            if decoders := self._fleet.pick("decode", self._cached, self._refusals, self._model):
                return decoders[0]
            self._unlock()
            if self._refusals:
                raise self._refusals.popitem()[1]

    def _unlock(self) -> None:
        if self._holds_lock:
            self._holds_lock = False
            self._last_try.release()

    async def _stream_from(self, decoder: Member) -> Finish | None:
        """Runs the rest of the job on one worker. Returns None after a slow client's pause."""
        completion, router, ids = self._completion, self._fleet.router, self._page_ids
        # A request that may be crashing workers gets no spare prefill worker.
        prefillers = self._fleet.pick("prefill", self._cached, model=self._model)
        del prefillers[1 if self._failures else 2 :]
        first, spare, *_ = [member.endpoint.address for member in prefillers] + ["", ""]
        request = DecodeRequest(
            job=completion.job,
            prefill_address=first,
            spare_prefill_address=spare,
            accepted_before=self._accepted,
        )
        router.add_hints(request, decoder.endpoint.address, self._cached)
        call = DecodeStub(self._fleet.channels.to(decoder.endpoint.address)).Generate(request)
        began_with = len(completion.job.tokens)
        to_prefill = began_with - max(request.prefill_cached_tokens, request.peer_cached_tokens)
        prompt_load = {member.id: to_prefill for member in prefillers[:1]}
        # Its only token comes from the prefill worker, and nothing reaches the decode worker.
        relayed = first and completion.usage.completion_tokens + 1 == completion.job.max_tokens
        keeper = prefillers[0] if relayed else decoder
        del request  # a copy of the prompt
        offered = {"disagg.prefill_worker": prefillers[0].id} if prefillers else {}
        tracing.add_event("routed", {"disagg.decode_worker": decoder.id, **offered})
        router.load.update({decoder.id: 1, **prompt_load})
        try:
            if rpc.ACCEPTED in await call.initial_metadata():
                self._refusals.clear()
                self._on_accepted()
            async for event in call:
                router.load.subtract(prompt_load)
                prompt_load.clear()
                if event.transferred_tokens:
                    router.remember(prefillers[0], ids)
                if not completion.usage.completion_tokens:  # once the first token is on its way
                    asyncio.get_running_loop().call_soon(router.remember, keeper, ids)
                response = completion.accept(event)
                if response.HasField("finish"):
                    call.cancel()  # after a stop string, the worker is still generating
                    self._unlock()
                    router.remember(keeper, router.page_ids(completion.job, self._hashes))
                    await self._send(response)
                    return response.finish
                if self._failures and len(completion.job.tokens) - began_with >= TOKENS_TO_RESET:
                    self._failures = 0
                    self._unlock()
                if response.token_ids and not await self._send_or_pause(response, call):
                    return None
            raise rpc.CallError(grpc.StatusCode.INTERNAL, f"{decoder.id} ended the stream early")
        finally:
            call.cancel()
            router.load.subtract({decoder.id: 1, **prompt_load})

    async def _send_or_pause(self, response: GenerateResponse, call: grpc.aio.Call) -> bool:
        """Sends a response. Returns False if a slow client got the worker's call cancelled."""
        paused = False

        def pause() -> None:
            nonlocal paused
            paused = call.cancel()
            self._unlock()

        timer = asyncio.get_running_loop().call_later(PAUSE_SECONDS, pause)
        try:
            await self._send(response)
        finally:
            timer.cancel()
        return not paused

    def _recover(self, decoder: Member, error: grpc.aio.AioRpcError) -> None:
        """Handles a failed call: returns to retry on another worker, or raises."""
        refusal = rpc.verdict_in(error)
        if refusal and refusal.code == grpc.StatusCode.RESOURCE_EXHAUSTED:
            self._refusals[decoder.id] = refusal  # it stands only if every other worker refuses too
            return
        if refusal and refusal.code != grpc.StatusCode.UNAVAILABLE:
            raise refusal from None
        self._fleet.mark_unreachable(decoder)
        if rpc.ACCEPTED not in (error.initial_metadata() or ()):
            return
        self._accepted, self._waiting_since = True, time.monotonic()
        self._failures += not self._fleet.is_draining(decoder)
        extra = fields(request_id=self._completion.job.request_id, worker=decoder.id)
        if self._failures == MAX_FAILURES:
            message = f"the request lost {MAX_FAILURES} workers in a row, and may be the cause"
            log.error("%s", message, extra=extra)
            raise rpc.CallError(grpc.StatusCode.UNAVAILABLE, message) from None
        log.warning("the request lost its worker; moving it", extra=extra)
        self._completion.count_migration()
