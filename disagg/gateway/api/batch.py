"""Runs the GenerateRequests of one HTTP request together, and drains them at shutdown."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from io import StringIO
from itertools import groupby

from disagg.common.limits import MAX_LOGPROBS
from disagg.common.rpc import CallError
from disagg.gateway import tracing
from disagg.gateway.api.errors import ApiError
from disagg.gateway.core import GatewayCore
from disagg.gateway.routing.admission import REQUEST_BYTES, Reservation
from disagg.gateway.routing.failover import Send
from disagg.v1.inference_pb2 import Finish, GenerateRequest, GenerateResponse, Usage

_STOPPING = "the gateway is shutting down"
# The most entries of a batch that no worker has yet accepted, since starting one takes the loop.
_STARTING = 16
# A reply's first tokens have their logprobs' memory from the start, so that it is refused at once.
_RESERVED_TOKENS, _ALTERNATIVE_BYTES = 256, 16


class BatchRunner:
    def __init__(self, core: GatewayCore) -> None:
        self._core, self._draining = core, False
        self._running: dict[asyncio.Timeout, asyncio.Event] = {}  # each is set when it ends

    async def run(
        self,
        batch: Sequence[tuple[GenerateRequest, int, Send]],
        params: Mapping[str, str],
        accepted: asyncio.Event | None = None,
    ) -> list[Usage]:
        """Calls `GatewayCore.generate` with each entry. The first failure cancels the others.

        Sets `accepted` once workers have accepted every entry. Nothing is sent before that, so
        that the refusal of any entry is the refusal of the whole request."""
        if self._draining:
            raise ApiError(_STOPPING, status=503)
        pending, all_accepted = set(range(len(batch))), accepted or asyncio.Event()

        starting, failed = asyncio.Semaphore(_STARTING), list[int]()

        def accept(index: int) -> None:
            if index in pending:
                starting.release()
            pending.discard(index)
            if not pending:
                all_accepted.set()

        async def generate(index: int, request: GenerateRequest, size: int, send: Send) -> Finish:
            async def send_when_accepted(response: GenerateResponse) -> None:
                await all_accepted.wait()
                await send(response)

            own_send = send_when_accepted if accepted else send
            try:
                with tracing.generate_span(request):
                    return await self._core.generate(
                        request, size, own_send, partial(accept, index)
                    )
            except BaseException:
                failed.append(index)
                raise
            finally:
                if index in pending or failed:
                    starting.release()

        async def start() -> list[Finish]:
            # Reserved as a whole, or large batches could each get a part, and all be refused.
            with Reservation(self._core.admission.memory) as waiting:
                if len(batch) > 1:
                    waiting.resize(sum(REQUEST_BYTES + size for _, size, _ in batch))
                for n, entry in enumerate(batch):
                    await starting.acquire()
                    if failed:
                        break
                    waiting.resize(max(0, waiting.size - REQUEST_BYTES - entry[1]))
                    tasks.append(asyncio.create_task(generate(n, *entry)))
            return await asyncio.gather(*tasks)

        tasks, deadline = list[asyncio.Task[Finish]](), asyncio.timeout(None)
        try:
            async with deadline:
                self._running[deadline] = asyncio.Event()
                return [finish.usage for finish in await start()]
        except TimeoutError:
            raise ApiError(_STOPPING, status=503) from None
        except CallError as error:
            raise ApiError.of(error, params) from None
        finally:
            self._running.pop(deadline).set()
            for task in tasks:
                task.cancel()

    async def drain(self, seconds: float | None) -> None:
        """Refuses new requests, and fails those still running after `seconds`."""
        self._draining, now = True, asyncio.get_running_loop().time()
        for deadline in self._running:
            if not deadline.expired():
                deadline.reschedule(now + (seconds or 0))
        for ended in list(self._running.values()):
            await ended.wait()


class WholeReply(Reservation):
    """Collects one stream for a non-streaming reply. Leave its `with` block once that is sent."""

    def __init__(self, core: GatewayCore, request: GenerateRequest) -> None:
        super().__init__(core.admission.memory)
        tokens = min(request.stopping.max_tokens or _RESERVED_TOKENS, _RESERVED_TOKENS)
        self.resize(tokens * min(request.logprobs, MAX_LOGPROBS) * _ALTERNATIVE_BYTES)
        # Serialized, a response takes tens of bytes; as an object, hundreds.
        self._serialized, self._text, self._reasoning = bytearray(), StringIO(), StringIO()
        # Prompt logprobs come first, and can be too large to copy on the event loop.
        self._first = GenerateResponse()

    async def keep(self, response: GenerateResponse) -> None:
        if response.HasField("prompt_logprobs") and not self._serialized:
            self._first = response
        else:
            self._serialized += response.SerializeToString()
        self._text.write(response.text)
        self._reasoning.write(response.reasoning)
        scores = 8 * len(self._first.prompt_logprobs.top_ids)  # an id and a float32 each
        self.resize(max(self.size, scores + 2 * len(self._serialized)))

    def merged(self) -> GenerateResponse:
        """The responses as one, in which calls are whole. Call it once."""
        (merged := self._first).MergeFromString(bytes(self._serialized))
        merged.text, merged.reasoning = self._text.getvalue(), self._reasoning.getvalue()
        for _, run in groupby(merged.tool_call_deltas, lambda delta: delta.index):
            deltas = list(run)
            arguments = "".join(delta.arguments for delta in deltas)
            merged.tool_calls.add(id=deltas[0].id, name=deltas[0].name, arguments=arguments)
        merged.ClearField("tool_call_deltas")
        return merged
