"""Handlers that use only the tokenizer: vLLM's /tokenize and /detokenize, and token counting."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated

from aiohttp import web
from pydantic import Field

from disagg.common.rpc import CallError
from disagg.gateway.api.anthropic.request import MessagesRequest
from disagg.gateway.api.body import UNSUPPORTED, Items, parse_body
from disagg.gateway.api.errors import ApiError
from disagg.gateway.api.openai.messages import Message
from disagg.gateway.api.openai.requests import BaseRequest, Batch, ChatRequest, ModelRequest
from disagg.gateway.api.reading import read_request
from disagg.gateway.api.responses.request import ResponsesRequest
from disagg.gateway.api.writing import write_json
from disagg.gateway.core import GatewayCore
from disagg.gateway.validation import most_tokens
from disagg.tokenizer.tokenizer import Tokenizer
from disagg.v1.inference_pb2 import GenerateRequest


class TokenizeRequest(ChatRequest):
    """The body of POST /tokenize: a prompt, or a chat."""

    messages: Items[Message] = Field([])
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def _batch(self) -> Batch:
        return super()._batch() if self.messages else super()._batch()._replace(params={})

    def _prompts(self) -> Iterator[GenerateRequest]:
        if (self.prompt is not None) == bool(self.messages):
            raise ApiError("give either prompt or messages", "prompt")
        if self.messages and self.add_special_tokens:
            message = "add_special_tokens is not supported with messages: the template adds them"
            raise ApiError(message, "add_special_tokens", code=UNSUPPORTED)
        yield from super()._prompts() if self.messages else [GenerateRequest(text=self.prompt)]


class DetokenizeRequest(ModelRequest):
    """The body of POST /detokenize."""

    tokens: list[Annotated[int, Field(ge=0)]] = Field(fail_fast=True)


class TokenRoutes:
    def __init__(self, core: GatewayCore) -> None:
        self._core = core

    def routes(self) -> list[web.RouteDef]:
        count_input = partial(self._count, ResponsesRequest, {"object": "response.input_tokens"})
        return [
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.post("/v1/messages/count_tokens", partial(self._count, MessagesRequest, {})),
            web.post("/v1/responses/input_tokens", count_input),
        ]

    async def _count(
        self, body: type[BaseRequest], head: dict[str, str], request: web.Request
    ) -> web.Response:
        names = self._core.model_info.names
        batch = await read_request(self._core, request, lambda data: body.parse(data, names))
        tokens = await self._tokens(batch)
        return web.json_response(head | {"input_tokens": len(tokens)})

    async def _tokenize(self, request: web.Request) -> web.StreamResponse:
        names, tokenizer = self._core.model_info.names, self._tokenizer()

        def parse(data: bytes) -> tuple[Batch, bool, bool]:
            body = parse_body(TokenizeRequest, data, names)
            return body.batch(), body.add_special_tokens is not False, body.return_token_strs

        batch, add_special_tokens, with_strings = await read_request(self._core, request, parse)
        tokens, limits = await self._tokens(batch, add_special_tokens), await self._core.limits()
        strings = (tokenizer.bytes_of(token).decode(errors="backslashreplace") for token in tokens)
        reply = dict(count=len(tokens), max_model_len=limits.max_model_len, tokens=tokens)
        return await write_json(request, reply | {"token_strs": strings if with_strings else None})

    async def _detokenize(self, request: web.Request) -> web.StreamResponse:
        names, tokenizer = self._core.model_info.names, self._tokenizer()
        limits = await self._core.limits()

        def decode(data: bytes) -> str:
            tokens, most = parse_body(DetokenizeRequest, data, names).tokens, most_tokens(limits)
            if len(tokens) > most:
                raise ApiError(f"tokens has {len(tokens)} tokens; the limit is {most}", "tokens")
            if (highest := max(tokens, default=0)) >= limits.vocab_size:
                detail = f"has token {highest}; the vocabulary has {limits.vocab_size} tokens"
                raise ApiError(f"tokens {detail}", "tokens")
            return tokenizer.decode(tokens, special=True)

        return await write_json(
            request, {"prompt": await read_request(self._core, request, decode)}
        )

    async def _tokens(self, batch: Batch, add_special_tokens: bool = True) -> Sequence[int]:
        try:
            return await self._core.tokenize(batch.requests[0], batch.sizes[0], add_special_tokens)
        except CallError as error:
            raise ApiError.of(error, batch.params) from None

    def _tokenizer(self) -> Tokenizer:
        if (tokenizer := self._core.model_info.tokenizer) is None:
            raise ApiError("this model has no tokenizer.json")
        return tokenizer
