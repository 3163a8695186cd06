"""Carries one request to its end, over as many decode workers as that takes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

import grpc

from disagg.common import rpc
from disagg.common.logs import fields
from disagg.gateway.completion import Completion
from disagg.gateway.routing.admission import Admission
from disagg.gateway.routing.registry import WorkerRegistry
from disagg.v1.controller_pb2 import Member
from disagg.v1.inference_pb2 import Finish, GenerateResponse
from disagg.v1.worker_pb2 import DecodeEvent, DecodeRequest
from disagg.v1.worker_pb2_grpc import DecodeStub

log = logging.getLogger(__name__)

# A request that loses this many workers in a row may be what kills them, and is failed.
MAX_LOSSES = 4
# One that gets this many tokens from a worker is not, and its count starts again.
TOKENS_TO_CLEAR = 8
# A client that takes nothing for this long gives up its cache until it reads again.
PAUSE_SECONDS = 5.0

Send = Callable[[GenerateResponse], Awaitable[None]]


class FailoverStream:
    """A deadly request takes its whole batch down each time, so all of them become suspects.
    `last_try` lets only one suspect at a time make its last try, which spares the others."""

    def __init__(
        self,
        fleet: WorkerRegistry,
        epoch: int,
        admission: Admission,
        last_try: asyncio.Lock,
        completion: Completion,
        send: Send,
    ) -> None:
        self._fleet, self._admission, self._last_try = fleet, admission, last_try
        self._epoch, self._completion, self._send = epoch, completion, send
        self._losses, self._accepted, self._has_turn = 0, False, False
        self._unplaced_since = time.monotonic()
        self._keys: list[int] = []  # of the job's pages

    async def run(self) -> Finish:
        while (reason := self._completion.due_finish()) is None:
            decoder = await self._place()
            try:
                if (finish := await self._stream_from(decoder)) is not None:
                    return finish
                self._accepted, self._unplaced_since = True, time.monotonic()
            except grpc.aio.AioRpcError as error:
                self._recover(decoder, error)
            finally:
                self._end_turn()
        response = self._completion.accept(DecodeEvent(finish=reason))
        await self._send(response)
        return response.finish

    async def _place(self) -> Member:
        """Nobody holds `last_try` while waiting for a worker, or for a client."""
        while True:
            if not self._fleet.ready:
                with contextlib.nullcontext() if self._accepted else self._admission.waiting():
                    await self._fleet.wait_until_ready(time.monotonic() - self._unplaced_since)
            if self._losses == MAX_LOSSES - 1:
                self._has_turn = await self._last_try.acquire()
                self._unplaced_since = time.monotonic()
            if self._fleet.epoch != self._epoch:
                self._end_turn()
                raise rpc.CallError(grpc.StatusCode.UNAVAILABLE, "the fleet has changed its model")
            self._keys = self._fleet.router.keys_of(self._completion.job)
            if decoders := self._fleet.pick("decode", self._keys):
                return decoders[0]
            self._end_turn()

    def _end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._last_try.release()

    async def _stream_from(self, decoder: Member) -> Finish | None:
        """Run what is left of the job on one worker. None: the client paused, and is back."""
        completion, load, router = self._completion, self._fleet.load, self._fleet.router
        # A suspect gets no spare prefill worker to kill.
        prefillers = self._fleet.pick("prefill", self._keys)[: 1 if self._losses else 2]
        first, spare, *_ = [member.endpoint.address for member in prefillers] + ["", ""]
        cached = router.cached_tokens(prefillers[0], self._keys) if prefillers else 0
        call = DecodeStub(self._fleet.channels.to(decoder.endpoint.address)).Generate(
            DecodeRequest(
                job=completion.job,
                prefill_address=first,
                spare_prefill_address=spare,
                accepted_before=self._accepted,
                prefill_cached_tokens=cached,
            )
        )
        began_with = len(completion.job.tokens)
        prompt_load = {member.id: began_with - cached for member in prefillers[:1]}
        load.update({decoder.id: 1, **prompt_load})
        try:
            async for event in call:
                load.subtract(prompt_load)
                prompt_load.clear()
                if event.transferred_tokens:
                    router.remember(prefillers[0], self._keys)
                if not completion.usage.completion_tokens:  # once the first token is on its way
                    asyncio.get_running_loop().call_soon(router.remember, decoder, self._keys)
                response = completion.accept(event)
                if response.HasField("finish"):
                    call.cancel()  # after a stop string, the worker is still generating
                    self._end_turn()
                    router.remember(decoder, router.keys_of(completion.job))
                    await self._send(response)
                    return response.finish
                if self._losses and len(completion.job.tokens) - began_with >= TOKENS_TO_CLEAR:
                    self._losses = 0
                    self._end_turn()
                if response.token_ids and not await self._send_or_pause(response, call):
                    return None
            raise rpc.CallError(grpc.StatusCode.INTERNAL, f"{decoder.id} ended the stream early")
        finally:
            call.cancel()
            load.subtract({decoder.id: 1, **prompt_load})

    async def _send_or_pause(self, response: GenerateResponse, call: grpc.aio.Call) -> bool:
        """False if the client took so long that the worker's call was ended meanwhile."""
        paused = False

        def pause() -> None:
            nonlocal paused
            paused = call.cancel()
            self._end_turn()

        timer = asyncio.get_running_loop().call_later(PAUSE_SECONDS, pause)
        try:
            await self._send(response)
        finally:
            timer.cancel()
        return not paused

    def _recover(self, decoder: Member, error: grpc.aio.AioRpcError) -> None:
        """Returns if the request should go to another worker."""
        verdict = rpc.verdict_in(error)
        if verdict and verdict.code != grpc.StatusCode.UNAVAILABLE:
            raise verdict from None
        self._fleet.suspect(decoder)
        if rpc.ACCEPTED not in (error.initial_metadata() or ()):
            return
        self._accepted, self._unplaced_since = True, time.monotonic()
        self._losses += not self._fleet.is_leaving(decoder)
        about = fields(request_id=self._completion.job.request_id, worker=decoder.id)
        if self._losses == MAX_LOSSES:
            message = f"the request lost {MAX_LOSSES} workers in a row, and may be the cause"
            log.error("%s", message, extra=about)
            raise rpc.CallError(grpc.StatusCode.UNAVAILABLE, message) from None
        log.warning("the request lost its worker; moving it", extra=about)
        self._completion.count_migration()
