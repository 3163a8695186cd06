"""Handlers for /v1/models, /v1/completions and /v1/chat/completions."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from disagg.gateway.api.batch import BatchRunner, WholeReply
from disagg.gateway.api.errors import ApiError
from disagg.gateway.api.openai.choices import ChatChoice, Choice, Json, TextChoice, usage_of
from disagg.gateway.api.openai.requests import Batch, ChatRequest, CompletionRequest, check_model
from disagg.gateway.api.reading import read_request
from disagg.gateway.api.sse import EventStream
from disagg.gateway.api.writing import write_json
from disagg.gateway.core import GatewayCore
from disagg.v1.inference_pb2 import GenerateResponse

Send = Callable[[Choice, GenerateResponse], Awaitable[None]]


def request_id(request: web.Request, reply_id: str) -> str:
    """The id that a request has in the logs."""
    header = request.headers.get("X-Request-Id", "")
    return header if header and header.isascii() else reply_id


class OpenAiRoutes:
    def __init__(self, core: GatewayCore, runner: BatchRunner) -> None:
        self._core, self._runner, self._started = core, runner, int(time.time())

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
            web.post("/v1/completions", partial(self._complete, is_chat=False)),
            web.post("/v1/chat/completions", partial(self._complete, is_chat=True)),
        ]

    async def _models(self, request: web.Request) -> web.Response:
        models = list(map(self._description, self._core.model_info.names))
        return web.json_response({"object": "list", "data": models})

    async def _model(self, request: web.Request) -> web.Response:
        name = check_model(request.match_info["name"], self._core.model_info.names)
        return web.json_response(self._description(name))

    def _description(self, name: str) -> Json:
        limits = self._core.fleet.limits
        model = dict(id=name, object="model", created=self._started)
        return model | dict(owned_by="disagg", max_model_len=limits and limits.max_model_len)

    async def _complete(self, request: web.Request, is_chat: bool) -> web.StreamResponse:
        model, body = self._core.model_info, ChatRequest if is_chat else CompletionRequest
        batch = await read_request(self._core, request, lambda data: body.parse(data, model.names))
        reply_id = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        for entry in batch.requests:
            entry.request_id = request_id(request, reply_id)
        kind = "chat.completion" + ".chunk" * batch.stream if is_chat else "text_completion"
        head = dict(id=reply_id, object=kind, created=int(time.time()), model=model.name)
        choice: type[Choice] = ChatChoice if is_chat else TextChoice
        choices = [choice(batch, n, model.tokenizer) for n in range(len(batch.requests))]
        if batch.stream:
            return await self._stream(batch, choices, head, EventStream(request))
        return await self._respond(batch, choices, head, request)

    async def _respond(
        self, batch: Batch, choices: list[Choice], head: Json, request: web.Request
    ) -> web.StreamResponse:
        with contextlib.ExitStack() as stack:
            replies = {c: stack.enter_context(WholeReply(self._core, c.request)) for c in choices}
            usage = await self._generate(batch, choices, lambda c, sent: replies[c].keep(sent))
            entries = (choice.whole(reply.merged()) for choice, reply in replies.items())
            return await write_json(request, head | dict(choices=entries, usage=usage))

    async def _stream(
        self, batch: Batch, choices: list[Choice], head: Json, events: EventStream
    ) -> web.StreamResponse:
        head = head | {"usage": None} if batch.include_usage else head

        async def send(choice: Choice, response: GenerateResponse) -> None:
            await events.send([head | {"choices": [entry]} for entry in choice.chunks(response)])

        with contextlib.suppress(ConnectionError):  # the client has disconnected
            try:
                async with events:
                    usage = await self._generate(batch, choices, send, events.accepted)
                last = [head | dict(choices=[], usage=usage)] if batch.include_usage else []
            except ApiError as error:
                if not events.response.prepared:
                    raise
                last = [error.body()]
            await events.send(last, "[DONE]")
        return events.response

    async def _generate(
        self, batch: Batch, choices: list[Choice], send: Send, accepted: asyncio.Event | None = None
    ) -> Json:
        entries = [(choice.request, choice.size, partial(send, choice)) for choice in choices]
        return usage_of(batch, await self._runner.run(entries, batch.params, accepted))
