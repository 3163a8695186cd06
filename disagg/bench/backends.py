"""How a benchmark reaches a service: by our gRPC API, or by any server's OpenAI API."""

import json
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import httpx

from disagg.client import AsyncClient, RequestError
from disagg.common.credentials import checked_key
from disagg.common.errors import DisaggError
from disagg.common.loopback import local_host

# The OpenAI API does not tell a vocabulary's size. Few are smaller than this.
ASSUMED_VOCAB_SIZE = 32_000


class Model(NamedTuple):
    name: str
    vocab_size: int
    max_model_len: int | None


@dataclass
class Reply:
    token_ids: list[int] = field(default_factory=list)  # empty if the server does not give them
    arrivals: list[float] = field(default_factory=list)  # of each token, by time.perf_counter
    cached_tokens: int | None = None  # None if the server does not say
    stages: dict[str, float] = field(default_factory=dict)


class Backend(Protocol):
    """Both methods raise DisaggError."""

    async def model(self) -> Model: ...

    async def complete(
        self, prompt: list[int], max_tokens: int, temperature: float, seed: int
    ) -> Reply: ...


class GrpcBackend:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client

    async def model(self) -> Model:
        try:
            model = await self._client.model_info()
        except RequestError as error:
            raise DisaggError(str(error)) from None
        return Model(model.name, model.vocab_size, model.max_model_len)

    async def complete(
        self, prompt: list[int], max_tokens: int, temperature: float, seed: int
    ) -> Reply:
        reply = Reply()
        try:
            async for response in self._client.stream(
                prompt, max_tokens=max_tokens, ignore_eos=True, temperature=temperature, seed=seed
            ):
                reply.arrivals += [time.perf_counter()] * len(response.token_ids)
                reply.token_ids += response.token_ids
        except RequestError as error:
            raise DisaggError(str(error)) from None
        reply.cached_tokens = response.finish.usage.cached_tokens
        reply.stages = dict(response.finish.stage_seconds)
        return reply


class OpenAiBackend:
    """Streams /v1/completions, with the `ignore_eos` of vLLM and SGLang."""

    def __init__(self, client: httpx.AsyncClient, name: str | None) -> None:
        self._client, self._name = client, name

    async def model(self) -> Model:
        async with self._call("GET", "models", timeout=30) as answer:
            models = {entry["id"]: entry for entry in json.loads(await answer.aread())["data"]}
            name = self._name = self._name or next(iter(models), "")
            if name not in models:
                raise DisaggError(f"it serves {', '.join(models) or 'no model'}, not {name!r}")
            return Model(name, ASSUMED_VOCAB_SIZE, models[name].get("max_model_len"))

    async def complete(
        self, prompt: list[int], max_tokens: int, temperature: float, seed: int
    ) -> Reply:
        body = dict(
            model=self._name, prompt=prompt, max_tokens=max_tokens, temperature=temperature,
            seed=seed, ignore_eos=True, stream=True,
            stream_options={"include_usage": True},
        )  # fmt: skip
        reply, usage, finished = Reply(), dict[str, Any](), False
        async with self._call("POST", "completions", json=body) as answer:
            async for data in _events(answer):
                now, chunk = time.perf_counter(), json.loads(data)
                if "error" in chunk:
                    raise DisaggError(_message(chunk))
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or ():
                    finished |= bool(choice.get("finish_reason"))
                    # A token may have no text of its own, but a last chunk may have no token.
                    if choice.get("text") or not (finished and reply.arrivals):
                        reply.arrivals.append(now)
            if not finished:
                raise DisaggError("the stream ended before the reply did")
            # Only the total of tokens is known, so it is spread evenly over the chunks.
            seen, count = reply.arrivals, usage.get("completion_tokens") or len(reply.arrivals)
            reply.arrivals = [seen[n * len(seen) // count] for n in range(count)]
            reply.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return reply

    @asynccontextmanager
    async def _call(self, method: str, route: str, **options: Any) -> AsyncIterator[httpx.Response]:
        try:
            async with self._client.stream(method, route, **options) as answer:
                if not answer.is_success:
                    await answer.aread()
                    is_json = "json" in answer.headers.get("content-type", "")
                    cause = _message(answer.json()) if is_json else answer.reason_phrase
                    raise DisaggError(f"{answer.status_code}: {cause}")
                yield answer
        except httpx.HTTPError as error:
            raise DisaggError(str(error) or type(error).__name__) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise DisaggError(f"the answer to /v1/{route} is not the OpenAI API's") from None


async def _events(answer: httpx.Response) -> AsyncIterator[bytes]:
    """Each event's data. httpx's own lines also end at U+2028 and such, which JSON may hold."""
    rest = b""
    async for piece in answer.aiter_bytes():
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                yield data


def _message(body: Any) -> str:
    error = body.get("error", body)
    return str(error.get("message", error) if isinstance(error, dict) else error)


@asynccontextmanager
async def connect_grpc(connect: Callable[[], AsyncClient]) -> AsyncIterator[Backend]:
    try:
        client = connect()
    except (OSError, ValueError) as error:
        raise DisaggError(str(error)) from None
    async with client:
        yield GrpcBackend(client)


@asynccontextmanager
async def connect_openai(
    url: str, model: str | None, api_key: str | None, tls: bool, tls_ca: Path | None
) -> AsyncIterator[Backend]:
    """`url` is a server's, without /v1, or unix:PATH."""
    trust, limits = ssl.create_default_context(cafile=tls_ca), httpx.Limits(max_connections=None)
    transport = None
    if url.startswith("unix:"):
        transport = httpx.AsyncHTTPTransport(trust, uds=url.removeprefix("unix:"), limits=limits)
        url = f"{'https' if tls or tls_ca else 'http'}://localhost"
    headers = {"Authorization": f"Bearer {checked_key(api_key, '--api-key')}"} if api_key else {}
    try:
        client = httpx.AsyncClient(
            base_url=f"{url}/v1/", headers=headers, verify=trust, limits=limits,
            transport=transport, trust_env=not local_host(url),
            timeout=httpx.Timeout(None, connect=30),
        )  # fmt: skip
    except httpx.InvalidURL as error:
        raise DisaggError(f"--address {url}: {error}") from None
    async with client:
        yield OpenAiBackend(client, model)
