"""Handlers for /v1/responses and /v1/messages, whose replies are sequences of blocks."""

import contextlib
from collections.abc import Callable
from functools import partial

from aiohttp import web

from disagg.gateway.api.anthropic.request import MessagesRequest
from disagg.gateway.api.batch import BatchRunner
from disagg.gateway.api.block_writer import BlockWriter, Json
from disagg.gateway.api.body import parse_body
from disagg.gateway.api.errors import ApiError
from disagg.gateway.api.openai.requests import Batch
from disagg.gateway.api.openai.routes import request_id
from disagg.gateway.api.reading import read_request
from disagg.gateway.api.responses.request import ResponsesRequest
from disagg.gateway.api.sse import EventStream
from disagg.gateway.api.writing import write_json
from disagg.gateway.core import GatewayCore
from disagg.gateway.routing.admission import Reservation
from disagg.v1.inference_pb2 import GenerateResponse

_PIECE_BYTES = 64  # a writer keeps the whole reply, as one string for each response


class BlockRoutes:
    def __init__(self, core: GatewayCore, runner: BatchRunner) -> None:
        self._core, self._runner = core, runner

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/responses", partial(self._reply, ResponsesRequest)),
            web.post("/v1/messages", partial(self._reply, MessagesRequest)),
        ]

    async def _reply(
        self, body_type: type[ResponsesRequest | MessagesRequest], request: web.Request
    ) -> web.StreamResponse:
        model = self._core.model_info

        def parse(data: bytes) -> tuple[Batch, BlockWriter]:
            body = parse_body(body_type, data, model.names)
            return body.batch(), body.writer(model.name)

        batch, writer = await read_request(self._core, request, parse)
        batch.requests[0].request_id = request_id(request, writer.id)
        with Reservation(self._core.admission.memory) as memory:

            def push(response: GenerateResponse) -> list[Json]:
                memory.resize(memory.size + _PIECE_BYTES + 2 * response.ByteSize())
                return writer.push(response)

            async def keep(response: GenerateResponse) -> None:
                push(response)

            if batch.stream:
                return await self._stream(request, batch, writer, push)
            await self._runner.run([(batch.requests[0], batch.sizes[0], keep)], batch.params)
            return await write_json(request, writer.body())

    async def _stream(
        self,
        request: web.Request,
        batch: Batch,
        writer: BlockWriter,
        push: Callable[[GenerateResponse], list[Json]],
    ) -> web.StreamResponse:
        events = EventStream(request, named=True, keepalive=writer.keepalive)

        async def send(response: GenerateResponse) -> None:
            await events.send(push(response))

        entries = [(batch.requests[0], batch.sizes[0], send)]
        with contextlib.suppress(ConnectionError):  # the client has disconnected
            try:
                async with events:
                    await self._runner.run(entries, batch.params, events.accepted)
            except ApiError as error:
                if not events.response.prepared:
                    raise
                await events.send(writer.error_events(error))
        return events.response
