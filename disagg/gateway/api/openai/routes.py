"""/v1/models, /v1/completions and /v1/chat/completions."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from disagg.common.rpc import CallError
from disagg.gateway.api.errors import ApiError
from disagg.gateway.api.openai.choices import ChatChoice, Choice, Json, TextChoice, joined, usage_of
from disagg.gateway.api.openai.requests import Order, check_model, read_order
from disagg.gateway.api.sse import Events
from disagg.gateway.core import GatewayCore
from disagg.gateway.routing.admission import LARGE_BYTES
from disagg.v1.inference_pb2 import GenerateResponse, Usage

Send = Callable[[Choice, GenerateResponse], Awaitable[None]]
_STOPPING = "the gateway is shutting down"


class OpenAiRoutes:
    def __init__(self, core: GatewayCore) -> None:
        self._core, self._started, self._draining = core, int(time.time()), False
        self._open: dict[asyncio.Timeout, asyncio.Event] = {}  # each is set once it has ended

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
            web.post("/v1/completions", partial(self._complete, is_chat=False)),
            web.post("/v1/chat/completions", partial(self._complete, is_chat=True)),
        ]

    async def drain(self, seconds: float | None) -> None:
        """Refuse new requests, and fail those that are still open after this long."""
        self._draining, now = True, asyncio.get_running_loop().time()
        for deadline in self._open:
            if not deadline.expired():
                deadline.reschedule(now + (seconds or 0))
        for ended in list(self._open.values()):
            await ended.wait()

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._description()]})

    async def _model(self, request: web.Request) -> web.Response:
        check_model(request.match_info["name"], self._core.model_info.name)
        return web.json_response(self._description())

    def _description(self) -> Json:
        limits = self._core.fleet.limits
        model = dict(id=self._core.model_info.name, object="model", created=self._started)
        return model | dict(owned_by="disagg", max_model_len=limits and limits.max_model_len)

    async def _complete(self, request: web.Request, is_chat: bool) -> web.StreamResponse:
        order = await self._order(await request.read(), is_chat)
        model_info, identity = (
            self._core.model_info,
            f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
        )
        given = request.headers.get("X-Request-Id", "")
        for choice in order.choices:
            choice.request_id = given if given and given.isascii() else identity
        kind: type[Choice] = ChatChoice if is_chat else TextChoice
        choices = [kind(order, n, model_info.tokenizer) for n in range(len(order.choices))]
        name = "chat.completion" + ".chunk" * order.stream if is_chat else "text_completion"
        head = dict(id=identity, object=name, created=int(time.time()), model=model_info.name)
        if order.stream:
            return await self._stream(order, choices, head, Events(request))
        return await self._whole(order, choices, head)

    async def _order(self, body: bytes, is_chat: bool) -> Order:
        try:
            read = partial(read_order, body, self._core.model_info.name, is_chat)
            return await asyncio.to_thread(read) if len(body) > LARGE_BYTES else read()
        except ApiError:
            self._core.metrics.requests.labels("invalid").inc()
            raise

    async def _whole(self, order: Order, choices: list[Choice], head: Json) -> web.Response:
        responses: dict[Choice, list[GenerateResponse]] = {choice: [] for choice in choices}

        async def keep(choice: Choice, response: GenerateResponse) -> None:
            responses[choice].append(response)

        def answer() -> web.Response:
            entries = [choice.whole(joined(own)) for choice, own in responses.items()]
            return web.json_response(head | dict(choices=entries, usage=usage))

        usage = usage_of(order, await self._generate(choices, keep))
        is_large = order.choices[0].HasField("logprobs")
        return await asyncio.to_thread(answer) if is_large else answer()

    async def _stream(
        self, order: Order, choices: list[Choice], head: Json, events: Events
    ) -> web.StreamResponse:
        head = head | {"usage": None} if order.stream_usage else head

        async def send(choice: Choice, response: GenerateResponse) -> None:
            await events.send([head | {"choices": [entry]} for entry in choice.chunks(response)])

        with contextlib.suppress(ConnectionError):  # the client has gone
            try:
                usage = usage_of(order, await self._generate(choices, send))
                last = [head | dict(choices=[], usage=usage)] if order.stream_usage else []
            except ApiError as error:
                if not events.response.prepared:
                    raise
                last = [error.body()]
            await events.send(last, last=True)
        return events.response

    async def _generate(self, choices: list[Choice], send: Send) -> list[Usage]:
        """The first choice to fail ends the others."""
        if self._draining:
            raise ApiError(_STOPPING, status=503)
        generate = self._core.generate
        tasks = [
            asyncio.create_task(generate(c.request, c.size, partial(send, c))) for c in choices
        ]
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._open[deadline] = asyncio.Event()
                return [finish.usage for finish in await asyncio.gather(*tasks)]
        except TimeoutError:
            raise ApiError(_STOPPING, status=503) from None
        except CallError as error:
            raise ApiError.of(error, is_chat=isinstance(choices[0], ChatChoice)) from None
        finally:
            self._open.pop(deadline).set()
            for task in tasks:
                task.cancel()
