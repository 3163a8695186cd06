"""Requests at and past each of the gateway's stated limits, and long conversations."""

import gzip
import json
import random
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from disagg.common.limits import MAX_BIASES, MAX_LOGPROBS
from disagg.common.settings import GatewayConfig
from disagg.gateway import long_text, request_size, validation
from disagg.gateway.api.openai import requests
from disagg.gateway.chat.grammars import schemas
from disagg.gateway.chat.prompt import MAX_SPELLED_CONTROL_TOKENS, MAX_TOOLS
from disagg.tokenizer.tokenizer import Tokenizer
from disagg.v1 import inference_pb2 as pb

Json = dict[str, Any]

MAX_BYTES = GatewayConfig().max_request_mib << 20
CHAT, TEXT, GRPC = "/v1/chat/completions", "/v1/completions", "/disagg.v1.Inference/Generate"
_HELLO = [{"role": "user", "content": "Hello"}]
_SPARE = 200  # of a limit, for the rest of the body


class Case(NamedTuple):
    name: str
    route: str
    status: int  # a 429 is right too, for all but one of those that are sent together
    body: Callable[[], Json | bytes | pb.GenerateRequest]
    headers: dict[str, str] | None = None
    chunked: bool = False

    def encoded(self) -> bytes:
        if isinstance(body := self.body(), pb.GenerateRequest):
            body.stopping.max_tokens = 1
            return body.SerializeToString()
        return body if isinstance(body, bytes) else encode({"max_tokens": 1} | body)


def encode(body: Json) -> bytes:
    return json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()


class Prose:
    """Seeded text, from the words of this project's source and docs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        root, self._random = Path(__file__).parents[1], random.Random(0)
        files = sorted([*root.glob("docs/*.md"), *root.glob("disagg/**/*.py")])
        self._words = re.findall(r"\s*\S{1,40}", "".join(file.read_text() for file in files))
        sample = self._text(200_000)
        self._words_a_token = 200_000 / len(tokenizer.encode(sample, False))

    def __call__(self, tokens: float) -> str:
        """About this many tokens."""
        return self._text(int(tokens * self._words_a_token))

    def _text(self, words: int) -> str:
        return "".join(self._random.choices(self._words, k=words))


def conversation(prose: Prose, messages: int, tokens: int, tools: int) -> Json:
    """An agent's history: a call in every fourth message, and its result in the next."""
    history = list[Json]()
    for n in range(messages):
        role = ("user", "assistant", "tool", "assistant")[n % 4]
        history.append({"role": role, "content": prose(tokens / messages)})
        if n % 4 == 1:
            function = dict(name=f"tool_{n % tools}", arguments='{"path": "a/b.py", "line": 3}')
            history[-1]["tool_calls"] = [dict(id=f"call_{n}", function=function)]
        if role == "tool":
            history[-1]["tool_call_id"] = f"call_{n - 1}"
    return dict(messages=history, tools=_tools(tools, prose(50)), max_tokens=1)


def cases(prose: Prose, context: int, control_token: str) -> Iterator[Case]:
    yield from _sizes()
    yield from _counts(context)
    yield from _prompts(prose, context, control_token)
    yield from _options(prose)


def _sizes() -> Iterator[Case]:
    def padded(size: int, first: str = "") -> Json:
        return dict(messages=_HELLO, metadata=first + "x" * size)

    def text(size: int) -> pb.GenerateRequest:
        return pb.GenerateRequest(text="a b " * (size // 4))

    most, huge = MAX_BYTES - _SPARE, 60_000_000
    yield Case("an ignored field, at the body's limit", CHAT, 200, lambda: padded(most))
    yield Case("the same, with an emoji", CHAT, 200, lambda: padded(most, "\U0001f600"))
    yield Case("the same, past the limit", CHAT, 413, lambda: padded(MAX_BYTES))
    yield Case("the same, of 60 MB", CHAT, 413, lambda: padded(huge))
    yield Case("the same, chunked", CHAT, 413, lambda: padded(huge), chunked=True)
    zipped = {"Content-Encoding": "gzip"}
    yield Case("the same, in gzip", CHAT, 413, lambda: gzip.compress(encode(padded(huge))), zipped)
    for route in ("/v1/messages", "/v1/responses", "/tokenize", "/detokenize"):
        yield Case(f"the same, to {route}", route, 413, lambda: padded(huge), chunked=True)
    yield Case("gRPC, at the message's limit", GRPC, 400, lambda: text(most))
    yield Case("gRPC, of 60 MB", GRPC, 429, lambda: text(huge))


def _counts(context: int) -> Iterator[Case]:
    def ignored(item: Any, count: int) -> Json:
        return dict(messages=_HELLO, metadata=[item] * count)

    def messages(count: int) -> Json:
        return dict(messages=[{"role": "user", "content": "a"}] * count)

    def grpc_messages(count: int) -> pb.GenerateRequest:
        return pb.GenerateRequest(chat=messages(count))

    def tools(count: int) -> Json:
        return dict(messages=_HELLO, tools=_tools(count, "A tool."))

    for name, item, limit in (
        ("objects", {"a": 1}, request_size.MAX_OBJECTS),
        ("strings", "ab", request_size.MAX_STRINGS),
        ("values", 1000, request_size.MAX_VALUES),
        ("values that are fractions", 0.5, request_size.MAX_VALUES),
    ):
        for where, status, count in (("at", 200, limit - _SPARE), ("past", 413, limit + _SPARE)):
            yield Case(f"{name}, {where} the limit", CHAT, status, partial(ignored, item, count))
    most = validation.MAX_MESSAGES
    fits = 200 if 8 * most < context else 400
    yield Case("messages, at the limit", CHAT, fits, lambda: messages(most))
    yield Case("the same, to /v1/messages", "/v1/messages", fits, lambda: messages(most))
    as_input: Callable[[], Json] = partial(
        dict, input=messages(most)["messages"], max_output_tokens=1
    )
    yield Case("the same, to /v1/responses", "/v1/responses", fits, as_input)
    yield Case("the same, over gRPC", GRPC, fits, lambda: grpc_messages(most))
    yield Case("messages, past the limit", CHAT, 400, lambda: messages(most + 1))
    yield Case("650,000 messages", CHAT, 413, lambda: messages(650_000))
    yield Case("the same, over gRPC", GRPC, 429, lambda: grpc_messages(650_000))
    yield Case("tools, at the limit", CHAT, 200, lambda: tools(MAX_TOOLS))
    yield Case("tools, past the limit", CHAT, 400, lambda: tools(MAX_TOOLS + 1))
    yield Case("400,000 tools", CHAT, 413, lambda: tools(400_000), chunked=True)


def _prompts(prose: Prose, context: int, control_token: str) -> Iterator[Case]:
    def said(text: str) -> Json:
        return dict(messages=[{"role": "user", "content": text}])

    def filled(unit: str) -> Json:
        return said(unit * ((MAX_BYTES - _SPARE) // (len(encode({"": unit})) - 7)))

    most = validation.most_tokens(validation.Limits(0, context))
    yield Case("token ids, at the context", TEXT, 200, lambda: dict(prompt=[999] * (context - 1)))
    yield Case("token ids, past it", TEXT, 400, lambda: dict(prompt=[999] * context))
    yield Case("prose, just within the context", CHAT, 200, lambda: said(prose(0.97 * context)))
    yield Case("prose, just past it", CHAT, 400, lambda: said(prose(1.03 * context)))
    yield Case("prose that fills the body", CHAT, 400, lambda: filled(prose(10_000)))
    yield Case("the same, with emoji", CHAT, 400, lambda: filled(prose(10_000) + "\U0001f600"))
    yield Case("Chinese that fills the body", CHAT, 400, lambda: filled("今天天气很好。"))
    yield Case("control tokens that fill the body", CHAT, 400, lambda: filled(control_token))
    spelled = control_token * MAX_SPELLED_CONTROL_TOKENS
    status = 200 if len(spelled) < 1.5 * context else 400
    yield Case("control tokens, at their limit", CHAT, status, lambda: said(spelled))
    yield Case("one word that fills the body", CHAT, 400, lambda: filled("x"))
    word = "xy" * (long_text.MAX_UNBROKEN_BYTES // 2)
    yield Case(
        "one word, at its limit",
        "/tokenize",
        200 if len(word) < 2 * most else 400,
        lambda: dict(prompt=word),
    )
    yield Case("one word of 4 MB", CHAT, 400, lambda: said("x" * 4_000_000))
    strings: Callable[..., Json] = partial(dict, return_token_strs=True)
    yield Case(
        "/tokenize, at its limit", "/tokenize", 200, lambda: strings(prompt=prose(0.97 * most))
    )
    yield Case("/tokenize, past it", "/tokenize", 400, lambda: strings(prompt=prose(1.03 * most)))
    count = min(most, request_size.MAX_VALUES - _SPARE)
    yield Case("/detokenize, at its limit", "/detokenize", 200, lambda: dict(tokens=[999] * count))


def _options(prose: Prose) -> Iterator[Case]:
    def chat(**options: Any) -> Callable[[], Json]:
        return lambda: {"messages": _HELLO} | options

    def schema(properties: int, size: int) -> Callable[[], Json]:
        field = dict(type="string", description="x" * (size // properties - 50))
        given = dict(type="object", properties={f"p{n}": field for n in range(properties)})
        return chat(response_format=dict(type="json_schema", json_schema=dict(schema=given)))

    def scored(tokens: int) -> Callable[[], Json]:
        return lambda: dict(prompt=[999] * tokens, echo=True, logprobs=alternatives)

    alternatives, n = MAX_LOGPROBS, requests.MAX_N
    huge_reply = dict(n=8, max_tokens=200, logprobs=True, top_logprobs=alternatives)
    yield Case("8 choices of 200 tokens, with 1,024 alternatives", CHAT, 200, chat(**huge_reply))
    yield Case(
        "alternatives, past the limit", CHAT, 400, chat(**huge_reply | {"top_logprobs": 1025})
    )
    most = validation.MAX_PROMPT_LOGPROBS // alternatives
    yield Case("prompt logprobs, at the limit", TEXT, 200, scored(most))
    yield Case("prompt logprobs, past it", TEXT, 400, scored(most + 1))
    prompts = ["Hello"] * (requests.MAX_CHOICES // n)
    yield Case("choices, at the limit", TEXT, 200, lambda: dict(prompt=prompts, n=n))
    yield Case("choices, past it", TEXT, 400, lambda: dict(prompt=[*prompts, "Hello"], n=n))
    share = requests.MAX_TOTAL_BYTES // n - _SPARE
    yield Case(
        "choices' bytes, at the limit",
        TEXT,
        200,
        lambda: dict(prompt=prose(share)[: share // 2], n=n),
    )
    stops = [f"{n:01024}" for n in range(validation.MAX_STOPS)]
    full = dict(stop=stops, stop_token_ids=[999] * validation.MAX_STOP_TOKENS)
    bias = dict.fromkeys(map(str, range(MAX_BIASES)), 1)
    yield Case("stops and biases, at their limits", CHAT, 200, chat(**full, logit_bias=bias))
    yield Case("stops, past the limit", CHAT, 400, chat(stop=[*stops, "a"]))
    size, properties = schemas.MAX_SCHEMA_BYTES, schemas.MAX_PROPERTIES
    yield Case("a schema, at its limits", CHAT, 200, schema(properties, size))
    yield Case("a schema, past them", CHAT, 400, schema(properties, 2 * size))


def _tools(count: int, description: str) -> list[Json]:
    fields = dict(path={"type": "string"}, line={"type": "integer"})
    shared = dict(description=description, parameters=dict(type="object", properties=fields))
    return [dict(type="function", function=dict(name=f"tool_{n}", **shared)) for n in range(count)]
