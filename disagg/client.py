"""A typed client for the gRPC API: `Client`, and `AsyncClient` with the same methods."""

import json
import os
import re
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import grpc

from disagg.common.loopback import local_host
from disagg.v1 import inference_pb2 as pb
from disagg.v1.inference_pb2_grpc import InferenceStub

__all__ = ["AsyncClient", "Client", "Completion", "Options", "Prompt", "RequestError"]

DEFAULT_ADDRESS = "127.0.0.1:50051"

# Text, token ids, or chat messages with ChatMessage's fields.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
_Tls = bool | str | os.PathLike[str]


class Options(TypedDict, total=False):
    """Request options: the fields of GenerateRequest, Sampling, Stopping and Chat.

    None leaves one unset. A field that holds JSON may be given as a mapping.
    """

    max_tokens: int | None
    min_tokens: int | None
    max_tokens_is_ceiling: bool | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logprobs: int | None
    request_id: str | None
    cache_salt: str | None
    logit_bias: Mapping[int, float] | None
    prompt_logprobs: int | None
    json_schema: str | Mapping[str, Any] | None
    choice: Sequence[str] | None
    regex: str | None
    grammar: str | None
    priority: int | None
    # These are Chat's.
    tools: Sequence[pb.Tool | Mapping[str, Any]] | None
    tool_choice: str | None  # "auto", "none" or "required"
    required_tool: str | None
    parallel_tool_calls: bool | None
    template_kwargs: str | Mapping[str, Any] | None
    parse_reply: bool | None


@dataclass(frozen=True)
class Completion:
    """A whole reply."""

    text: str
    token_ids: list[int]
    logprobs: list[pb.TokenLogprobs]
    finish_reason: str  # "stop" or "length"
    usage: pb.Usage
    stage_seconds: dict[str, float]
    reasoning: str = ""
    tool_calls: Sequence[pb.ToolCall] = ()
    prompt_logprobs: pb.PromptLogprobs | None = None


class RequestError(Exception):
    """The call ended with a status other than OK."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(f"{code.name}: {message}")
        self.code, self.message = code, message


class _Connection:
    _api: Any  # grpc or grpc.aio

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: _Tls = False
    ) -> None:
        """`tls` is True to trust the usual authorities, or a PEM file's path to trust that."""
        if api_key and not re.fullmatch(r"[!-~]+", api_key.strip()):  # gRPC's error would quote it
            raise ValueError("api_key: a key is printable ASCII characters, with no spaces")
        self._metadata = (("authorization", f"Bearer {api_key.strip()}"),) if api_key else ()
        proxied = int(not local_host(address))
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", proxied)]
        if tls is False or tls is None:
            self._channel = self._api.insecure_channel(address, options)
        else:
            trust = grpc.ssl_channel_credentials(None if tls is True else Path(tls).read_bytes())
            self._channel = self._api.secure_channel(address, trust, options)
        self._stub = InferenceStub(self._channel)

    @contextmanager
    def _call(self, method: Any, request: Any, timeout: float | None) -> Iterator[Any]:
        """Starts a call, cancels it on leaving, and turns its failure into a RequestError."""
        call = method(request, timeout=timeout, metadata=self._metadata)
        try:
            yield call
        except grpc.RpcError as error:
            raise RequestError(error.code(), error.details() or "") from None
        finally:
            call.cancel()


class Client(_Connection):
    """A blocking client of the gRPC API."""

    _api = grpc

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Streams a reply. Closing the generator cancels the request."""
        with self._call(self._stub.Generate, _request(prompt, options), timeout) as call:
            yield from call

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion:
        return _join(self.stream(prompt, timeout=timeout, **options))

    def model_info(self, timeout: float | None = None) -> pb.GetModelInfoResponse:
        with self._call(self._stub.GetModelInfo.future, pb.GetModelInfoRequest(), timeout) as call:
            return call.result()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """An asyncio client of the gRPC API. Create it on the event loop that will use it."""

    _api = grpc.aio

    async def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        """Streams a reply. Closing the generator, or cancelling its task, cancels the request."""
        with self._call(self._stub.Generate, _request(prompt, options), timeout) as call:
            async for response in call:
                yield response

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion:
        return _join([r async for r in self.stream(prompt, timeout=timeout, **options)])

    async def model_info(self, timeout: float | None = None) -> pb.GetModelInfoResponse:
        with self._call(self._stub.GetModelInfo, pb.GetModelInfoRequest(), timeout) as call:
            return await call

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _request(prompt: Prompt, options: Options) -> pb.GenerateRequest:
    with _naming("prompt"):
        request = _prompted(prompt)
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise TypeError(f"unknown option {name!r}")
        if value is None:
            continue
        if name in pb.Chat.DESCRIPTOR.fields_by_name and not request.HasField("chat"):
            raise TypeError(f"{name}: the prompt must be a list of messages")
        owners = request.sampling, request.stopping, request, request.chat
        owner: Any = next(m for m in owners if name in m.DESCRIPTOR.fields_by_name)
        with _naming(name):
            owner.MergeFrom(type(owner)(**{name: _as_field(name, value)}))
    if request.chat.required_tool and not request.chat.tool_choice:
        request.chat.tool_choice = pb.TOOL_CHOICE_REQUIRED
    return request


def _as_field(name: str, value: Any) -> Any:
    if name in ("stop", "choice") and isinstance(value, str):
        return [value]
    if name == "tool_choice":
        return "TOOL_CHOICE_" + ("UNSPECIFIED" if value == "auto" else str(value).upper())
    if name == "tools":
        return [
            {k: _as_field(k, v) for k, v in tool.items()} if isinstance(tool, Mapping) else tool
            for tool in value
        ]
    is_json = name in ("json_schema", "template_kwargs", "parameters")
    return json.dumps(dict(value)) if is_json and isinstance(value, Mapping) else value


def _prompted(prompt: Prompt) -> pb.GenerateRequest:
    if isinstance(prompt, str):
        return pb.GenerateRequest(text=prompt)
    # Bytes would pass for token ids, and a lone message for a list of its keys.
    if isinstance(prompt, bytes | bytearray | Mapping) or not isinstance(prompt, Iterable):
        raise TypeError(f"give text, token ids or a list of messages, not {type(prompt).__name__}")
    items: list[Any] = prompt if isinstance(prompt, list) else list(prompt)
    try:  # it is quicker to try a long list than to look through it
        request = pb.GenerateRequest(tokens=pb.TokenIds())
        request.tokens.ids.extend(items)
        return request
    except TypeError:
        if not any(isinstance(item, Mapping) for item in items):
            raise
    if not all(isinstance(item, Mapping) for item in items):
        raise TypeError("messages cannot be mixed with anything else")
    return pb.GenerateRequest(chat=pb.Chat(messages=[pb.ChatMessage(**item) for item in items]))


@contextmanager
def _naming(field: str) -> Iterator[None]:
    """Adds the field's name to protobuf's errors."""
    try:
        yield
    except TypeError as error:
        raise TypeError(f"{field}: {error}") from None
    except ValueError as error:
        raise ValueError(f"{field}: {error}") from None


def _join(stream: Iterable[pb.GenerateResponse]) -> Completion:
    responses = list(stream)
    first, finish = responses[0], responses[-1].finish
    return Completion(
        text="".join(response.text for response in responses),
        token_ids=[token for response in responses for token in response.token_ids],
        logprobs=[entry for response in responses for entry in response.logprobs],
        finish_reason="stop" if finish.reason == pb.FINISH_REASON_STOP else "length",
        usage=finish.usage,
        stage_seconds=dict(finish.stage_seconds),
        reasoning="".join(response.reasoning for response in responses),
        tool_calls=[call for response in responses for call in response.tool_calls],
        prompt_logprobs=first.prompt_logprobs if first.HasField("prompt_logprobs") else None,
    )
