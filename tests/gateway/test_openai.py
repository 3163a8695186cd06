"""The OpenAI routes, through OpenAI's own client."""

import asyncio
import contextlib
import json

import aiohttp
import openai
import pydantic
import pytest

from disagg.gateway.api import sse
from disagg.gateway.chat import formats
from tests.support.fleet import get, local_fleet, on_a_loop, until
from tests.support.tokenizer import END, with_end_token

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}<arg_key>{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    "{{ '<think>' if enable_thinking else '</think>' }}"
)
HELLO = [{"role": "user", "content": "Hello there, how are you today?"}]
CHAT = dict(model="tiny", messages=HELLO, max_tokens=12, seed=1, logit_bias={str(END): -100})
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in "ab"]
CALL = "<tool_call>{}<arg_key>city</arg_key><arg_value>{}</arg_value></tool_call>"


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    markers = filter(None, formats.GLM.markers)
    return with_end_token(checkpoint, tmp_path_factory.mktemp("glm"), "llama", markers, TEMPLATE)


@contextlib.asynccontextmanager
async def serving(folder, **settings):
    async with local_fleet(folder, **settings) as fleet:
        url = fleet.gateway.http_url + "/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="key", max_retries=0) as client:
            yield fleet, client


async def both_ways(client, **request):
    """Its first choice, which must be the same when the client puts it together from a stream."""
    whole = (await client.chat.completions.create(**request)).choices[0]
    chunks = [
        c.choices[0] async for c in await client.chat.completions.create(**request, stream=True)
    ]
    message, deltas = whole.message, [chunk.delta for chunk in chunks]
    for name in ("content", "reasoning_content", "reasoning"):
        joined = "".join(getattr(delta, name, None) or "" for delta in deltas)
        assert joined == (getattr(message, name, None) or "")
    calls = []
    for piece in (piece for delta in deltas for piece in delta.tool_calls or ()):
        calls += [[piece.function.name, ""]] if piece.id else []
        assert piece.index == len(calls) - 1
        calls[-1][1] += piece.function.arguments
    assert calls == [[c.function.name, c.function.arguments] for c in message.tool_calls or ()]
    assert [chunk.finish_reason for chunk in chunks if chunk.finish_reason] == [whole.finish_reason]
    assert deltas[0].role == message.role == "assistant"
    return whole


def called(calls):
    return [(call.function.name, json.loads(call.function.arguments)["city"]) for call in calls]


@on_a_loop
async def test_chat_is_the_same_over_either_api(folder):
    async with serving(folder) as (fleet, client):
        create = client.chat.completions.create
        assert [model.id async for model in client.models.list()] == ["tiny"]
        assert (
            await client.models.retrieve("tiny")
        ).max_model_len == fleet.gateway.core.fleet.limits.max_model_len
        options = dict(max_tokens=12, logit_bias={END: -100}, logprobs=2, parse_reply=True)
        expected = [await fleet.client.generate(HELLO, seed=seed, **options) for seed in (1, 2)]
        choice = await both_ways(client, **CHAT, user="me", metadata={"a": "b"}, store=False)
        assert (choice.message.content, choice.finish_reason) == (expected[0].text, "length")

        parts = [{"type": "text", "text": HELLO[0]["content"]}]
        request = CHAT | dict(messages=[{"role": "user", "content": parts}], n=2)
        request |= dict(logprobs=True, top_logprobs=2)
        reply = await create(**request)
        for choice, ours in zip(reply.choices, expected, strict=True):
            entries = choice.logprobs.content
            assert choice.message.content == ours.text
            assert [e.logprob for e in entries] == pytest.approx(
                [e.logprob for e in ours.logprobs], abs=1e-3
            )
            pairs = zip(entries, ours.token_ids, strict=True)
            assert all(e.bytes == [t] and len(e.top_logprobs) == 2 for e, t in pairs if t < 256)
        usage, length = reply.usage, expected[0].usage.prompt_tokens
        assert (usage.prompt_tokens, usage.total_tokens) == (length, length + 24)
        assert usage.prompt_tokens_details.cached_tokens == 32

        stream = await create(**request, stream=True, stream_options={"include_usage": True})
        *chunks, last = [chunk async for chunk in stream]
        assert (last.choices, last.usage) == ([], usage)
        second = [c.choices[0] for c in chunks if c.choices[0].index == 1]
        tokens = [entry.token for c in second if c.logprobs for entry in c.logprobs.content]
        assert tokens == [entry.token for entry in reply.choices[1].logprobs.content]


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
@on_a_loop
async def test_completions_take_batches_and_echo_their_prompts(folder):
    async with serving(folder) as (fleet, client):
        create = client.completions.create
        reply = await create(model="tiny", prompt=["é!", "b"], n=2, logit_bias={"120": 100})
        assert [(c.index, c.text) for c in reply.choices] == [(n, "x" * 16) for n in range(4)]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 64)

        ours = await fleet.client.generate("aé!", max_tokens=1, prompt_logprobs=1)
        fleet.script("yes. No")
        echo = dict(model="tiny", echo=True, logprobs=1)
        (choice,) = (await create(**echo, prompt=[list("aé!".encode())], stop=".")).choices
        scores = choice.logprobs
        assert (choice.text, choice.finish_reason) == ("aé!yes", "stop")
        assert scores.tokens == ["a", r"bytes:\xc3", r"bytes:\xa9", *"!yes."]
        assert scores.text_offset == [0, 1, 1, 2, 3, 4, 5, 6]
        assert scores.token_logprobs[:4] == [None, *ours.prompt_logprobs.logprobs]
        best = [max(top.values()) for top in scores.top_logprobs[1:4]]
        assert best == list(ours.prompt_logprobs.top_logprobs)

        chunks = [
            c.choices[0] async for c in await create(**echo, prompt="aé!", stop=".", stream=True)
        ]
        assert "".join(chunk.text for chunk in chunks) == choice.text
        assert [at for chunk in chunks for at in chunk.logprobs.text_offset] == scores.text_offset
        only = await create(**echo, prompt="aé!", max_tokens=0)
        assert (only.choices[0].text, only.usage.completion_tokens) == ("aé!", 0)
        assert only.choices[0].logprobs.tokens == scores.tokens[:4]


@on_a_loop
async def test_reasoning_and_calls_are_parsed_out_of_content(folder):
    async with serving(folder) as (fleet, client):
        request = dict(model="tiny", messages=HELLO, tools=TOOLS, max_tokens=99)
        thinking = request | dict(extra_body={"chat_template_kwargs": {"enable_thinking": True}})
        fleet.script("Hm.</think>Wait" + CALL.format("a", "St. Ives") + CALL.format("b", "Rome"))
        choice = await both_ways(client, **thinking, stop=".")
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Hm.", "Wait")
        assert called(message.tool_calls) == [("a", "St. Ives"), ("b", "Rome")]
        assert choice.finish_reason == "tool_calls" and len({c.id for c in message.tool_calls}) == 2
        one = await both_ways(client, **request, reasoning_effort="low", parallel_tool_calls=False)
        assert called(one.message.tool_calls) == [("a", "St. Ives")]
        none = await both_ways(client, **thinking, tool_choice="none", seed=1)
        assert not none.message.tool_calls and "<tool_call>" not in none.message.content
        cut = await both_ways(client, **thinking | {"max_tokens": 14})
        assert (cut.message.content, cut.finish_reason) == ("Wait", "length")
        assert cut.message.tool_calls[0].function.arguments == "{"

        ours = await fleet.client.generate(
            HELLO, tools=[TOOLS[0]["function"]], template_kwargs={"thinking": True}, max_tokens=99
        )
        assert (ours.reasoning, ours.text, len(ours.tool_calls)) == ("Hm.", "Wait", 2)

        fleet.script("Sunny")
        results = [dict(role="tool", tool_call_id=c.id, content="sun") for c in message.tool_calls]
        answer = await both_ways(
            client, **request | {"messages": [*HELLO, cut.message, message, *results]}
        )
        assert (answer.message.content, answer.finish_reason) == ("Sunny", "stop")


@on_a_loop
async def test_a_long_call_streams_in_pieces_but_is_whole_over_grpc(folder):
    async with serving(folder) as (fleet, client):
        city, create = "Oslo <think> " * 9, client.chat.completions.create
        fleet.script("Hm.</think>" + CALL.format("a", city))
        fleet.slow_down("decode", 0.002)
        request = dict(model="tiny", messages=HELLO, tools=TOOLS, reasoning_effort="low")
        stream = await create(**request, stream=True, stream_options={"include_usage": True})
        *chunks, last = [chunk async for chunk in stream]
        first, *rest = [call for c in chunks for call in c.choices[0].delta.tool_calls or ()]
        assert first.id and (first.function.name, first.function.arguments) == ("a", "")
        assert len(rest) > 5 and not any(call.id for call in rest)
        arguments = "".join(call.function.arguments for call in rest)
        assert json.loads(arguments) == {"city": city}
        assert last.usage.completion_tokens_details.reasoning_tokens == 4
        assert (await create(**request)).usage.completion_tokens_details.reasoning_tokens == 4

        tools = [TOOLS[0]["function"]]
        ours = await fleet.client.generate(HELLO, tools=tools, template_kwargs={"thinking": True})
        assert [call.arguments for call in ours.tool_calls] == [arguments]
        assert ours.usage.reasoning_tokens == 4


@on_a_loop
async def test_a_final_message_is_continued(folder):
    async with serving(folder) as (fleet, client):
        fleet.script(" fine")
        messages = [*HELLO, {"role": "assistant", "content": "I am"}]
        options = dict(continue_final_message=True, add_generation_prompt=False)
        choice = await both_ways(client, model="tiny", messages=messages, extra_body=options)
        assert choice.message.content == " fine"
        body = options | {"messages": messages}
        tokenized = await client.post(
            f"{fleet.gateway.http_url}/tokenize", body=body, cast_to=object
        )
        assert bytes(tokenized["tokens"][-4:]) == b"I am"


@on_a_loop
async def test_a_stream_is_kept_alive_during_its_prefill(folder, monkeypatch):
    monkeypatch.setattr(sse, "KEEPALIVE_SECONDS", 0.001)
    async with serving(folder) as (fleet, client):
        fleet.hold_after("prefill", 0)
        create = client.chat.completions.with_streaming_response.create
        async with create(model="tiny", messages=HELLO * 9, stream=True) as response:
            await until(lambda: fleet.engine("prefill").scheduler.admitted)
            assert await anext(response.iter_lines()) == ": working"


@on_a_loop
async def test_a_queued_stream_is_kept_alive_and_a_refused_one_has_its_status(folder, monkeypatch):
    monkeypatch.setattr(sse, "KEEPALIVE_SECONDS", 0.001)
    async with serving(folder, max_seqs=1, max_queue=1) as (fleet, client):
        fleet.hold_after("decode", 2)
        create, request = client.chat.completions.create, CHAT | {"stream": True}
        async with await create(**request) as running:
            await anext(running)
            async with client.chat.completions.with_streaming_response.create(**request) as queued:
                lines = queued.iter_lines()  # dropping it would close the stream
                assert await anext(lines) == ": working"
                with pytest.raises(openai.RateLimitError):
                    await create(**request)
                with pytest.raises(openai.BadRequestError):
                    await create(**request | {"messages": HELLO * 999})


@on_a_loop
async def test_structured_output_enforces_tools_and_formats_on_random_weights(folder):
    class Answer(pydantic.BaseModel):
        sure: bool
        count: int = pydantic.Field(ge=0, le=9)

    async with serving(folder) as (fleet, client):
        request = dict(model="tiny", messages=HELLO, max_tokens=200, seed=3)
        named = {"type": "function", "function": {"name": "b"}}
        choice = await both_ways(client, **request, tools=TOOLS, tool_choice=named)
        assert called(choice.message.tool_calls) in ([("b", "Oslo")], [("b", "Rome")])
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
        assert (
            await both_ways(client, **request, tools=TOOLS, tool_choice="required")
        ).message.tool_calls
        reply = await client.chat.completions.parse(**request, response_format=Answer, n=4)
        assert all(isinstance(choice.message.parsed, Answer) for choice in reply.choices)

        fleet.script('Any text</think>{"a": [1]} and more')
        request |= dict(reasoning_effort="high", response_format={"type": "json_object"})
        message = (await both_ways(client, **request)).message
        assert (message.reasoning_content, message.content) == ("Any text", '{"a": [1]}')


def part(**fields):
    return {"messages": [{"role": "user", "content": [fields]}]}


BAD_FORMAT = {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}
BAD_TOOL = {"function": {"name": "a", "parameters": {"properties": {"x": {"type": "thing"}}}}}
REFUSED = [
    ({"temperature": -1}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 1 << 40}, "max_tokens"),
    ({"n": 129}, "n"),
    ({"stop": [1]}, "stop"),
    ({"cache_salt": "x" * 4097}, "cache_salt"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 9999}, "top_logprobs"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"logit_bias": {"999": 1}}, "logit_bias"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "king", "content": ""}]}, "messages[0].role"),
    (part(type="image_url", image_url={}), "messages[0].content[0].type"),
    ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
    ({"tools": TOOLS * 2}, "tools"),
    ({"tools": [{"function": {"name": "max_model_len"}}] * 2}, "tools"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": TOOLS, "tool_choice": {"function": {"name": "c"}}}, "tool_choice"),
    ({"response_format": BAD_FORMAT}, "response_format"),
    ({"response_format": BAD_FORMAT, "tools": TOOLS}, "response_format"),
    ({"response_format": BAD_FORMAT, "tools": TOOLS, "tool_choice": "required"}, "response_format"),
    ({"tools": [BAD_TOOL], "response_format": {"type": "json_object"}}, "tools"),
    ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ({"audio": {"voice": "a"}}, "audio"),
    ({"best_of": 3}, "best_of"),
    ({"min_tokens": 99}, "min_tokens"),
    ({"bad_words": ["a"]}, "bad_words"),
    ({"guided_regex": "a"}, "guided_regex"),
    ({"prompt_logprobs": 0}, "prompt_logprobs"),
    ({"add_generation_prompt": False}, "add_generation_prompt"),
    ({"reasoning": {"max_tokens": 9}}, "reasoning.max_tokens"),
    ({"max_tokens": True}, "max_tokens"),
    ({"stop_token_ids": [-1]}, "stop_token_ids"),
    ({"messages": [5]}, "messages[0]"),
    ({"messages": [{"role": "user", "content": None}]}, "messages[0].content"),
    ({"messages": [{"role": "assistant", "prefix": True}]}, "messages[0].prefix"),
    (part(type="text"), "messages[0].content[0].text"),
    ({"tool_choice": {"function": {"name": ""}}}, "tool_choice.function.name"),
    ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "thinking.budget_tokens"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
]


@on_a_loop
async def test_a_request_past_the_context_has_the_code_that_agents_look_for(folder):
    async with serving(folder) as (_, client):
        chat, complete = client.chat.completions.create, client.completions.create
        long, oversized = "Hello there. " * 9999, "a" * (2 << 20)
        for param, create, fields in (
            ("max_tokens", complete, {"model": "tiny", "prompt": "a", "max_tokens": 9999}),
            ("messages", chat, CHAT | {"messages": [{"role": "user", "content": long}]}),
            ("messages", chat, CHAT | {"messages": [{"role": "user", "content": oversized}]}),
            ("prompt", complete, {"model": "tiny", "prompt": long}),
            ("prompt", complete, {"model": "tiny", "prompt": oversized}),
        ):
            with pytest.raises(openai.BadRequestError) as refusal:
                await create(**fields)
            error = refusal.value
            assert (error.param, error.code) == (param, "context_length_exceeded")
            assert "maximum context length" in error.body["message"]


@on_a_loop
async def test_errors_have_openais_shape_and_name_their_field(folder):
    async with serving(folder, api_key=("key",)) as (_, client):
        create = client.chat.completions.create
        for stream in (False, True):
            for fields, param in REFUSED:
                with pytest.raises(openai.BadRequestError) as refusal:
                    await create(**CHAT, stream=stream, extra_body=fields)
                error = refusal.value
                assert (error.param, error.type) == (param, "invalid_request_error")
                assert error.code != "context_length_exceeded"
                assert error.body["message"].startswith(param)
        await create(**CHAT, extra_body={"best_of": 1, "min_tokens": 0, "audio": None})
        await create(**CHAT, extra_body={"min_tokens": 12, "ignore_eos": True})
        for kind, code, call in (
            (openai.NotFoundError, "model_not_found", create(**CHAT | {"model": "other"})),
            (openai.NotFoundError, None, client.embeddings.create(model="tiny", input="a")),
            (
                openai.AuthenticationError,
                "invalid_api_key",
                client.with_options(api_key="no").models.list(),
            ),
        ):
            with pytest.raises(kind) as refusal:
                await call
            assert refusal.value.code == code and refusal.value.body["message"]
        url, headers = f"{client.base_url}completions", {"Authorization": "Bearer key"}
        bodies = b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}'
        async with aiohttp.ClientSession(headers=headers) as session:
            bodies += b'{"prompt": [true]}', b'{"prompt": [1.0]}', b'{"prompt": [4294967296]}'
            for body in (*bodies, b"[" * 100_000, b'{"prompt": [[1], -1]}'):
                async with session.post(url, data=body) as response:
                    assert response.status == 400 and (await response.json())["error"]["message"]


@on_a_loop
async def test_a_body_that_cannot_be_decompressed_is_the_clients_fault(folder, caplog):
    async with (
        local_fleet(folder) as fleet,
        aiohttp.ClientSession(fleet.gateway.http_url) as session,
    ):
        headers = {"Content-Encoding": "gzip"}
        response = await session.post("/v1/completions", data=b"not gzip", headers=headers)
        assert response.status == 400
        assert "Content-Encoding" in (await response.json())["error"]["message"]
    assert "Traceback" not in caplog.text


@on_a_loop
async def test_a_client_that_hangs_up_frees_its_workers(folder):
    async with serving(folder) as (fleet, client):
        fleet.hold_after("decode", 3)
        stream = await client.chat.completions.create(**CHAT, n=2, stream=True)
        waiting = asyncio.create_task(client.chat.completions.create(**CHAT))
        await until(lambda: len(fleet.engine("decode").scheduler.admitted) == 3)
        await stream.close()
        waiting.cancel()
        await until(fleet.idle)
        assert 'disagg_requests_total{outcome="cancelled"} 3.0' in (await get(fleet, "metrics"))[1]


@on_a_loop
async def test_a_drain_finishes_what_it_can_and_fails_the_rest(folder):
    async with serving(folder, drain_seconds=2) as (fleet, client):
        create = client.chat.completions.create
        fleet.hold_after("decode", 12)
        fleet.slow_down("decode")
        short, long = [await create(**CHAT | {"max_tokens": n}, stream=True) for n in (12, 50)]
        drain = asyncio.create_task(fleet.gateway.drain())
        with pytest.raises(openai.InternalServerError, match="shutting down") as refusal:
            await create(**CHAT)
        assert refusal.value.status_code == 503
        assert [chunk async for chunk in short][-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="shutting down"):
            _ = [chunk async for chunk in long]
        await drain


@on_a_loop
async def test_a_stream_is_not_silent_while_a_call_is_held_back(folder, monkeypatch):
    monkeypatch.setattr(sse, "KEEPALIVE_SECONDS", 0.001)
    async with serving(folder) as (fleet, client):
        fleet.script(CALL.format("a", "Oslo"))
        fleet.slow_down("decode", 0.005)
        create = client.chat.completions.with_streaming_response.create
        async with create(model="tiny", messages=HELLO, tools=TOOLS, stream=True) as response:
            text = await response.text()
    assert "\n: working\n\n" in text and text.endswith("data: [DONE]\n\n")
