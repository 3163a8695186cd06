"""/v1/responses, checked against the types of OpenAI's own client."""

import asyncio
import contextlib
import json
import random

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from disagg.gateway.api import opaque_reasoning, sse
from disagg.gateway.api.errors import ApiError
from disagg.gateway.api.responses.custom_input import CustomInput
from disagg.gateway.api.responses.request import ResponsesRequest
from tests.support.agents import CITY, agent_model, call, scripted_model
from tests.support.fleet import on_a_loop, until

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
WEATHER = dict(type="function", name="weather", parameters=CITY)
GRAMMAR = dict(type="grammar", syntax="lark", definition="start: /.+/")
PATCH = dict(type="custom", name="patch", description="Edits.", format=GRAMMAR)
SKY = dict(type="namespace", name="sky", description="Above.", tools=[WEATHER])
SEARCH = dict(type="tool_search", execution="client", parameters=CITY)
IMAGE = dict(type="input_image", image_url="data:image/png;base64,AAAA")
NOTE = "[image omitted: you can read only text]"


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return agent_model(checkpoint, tmp_path_factory.mktemp("agent"))


@contextlib.asynccontextmanager
async def serving(folder, monkeypatch, **settings):
    async with (
        scripted_model(folder, monkeypatch, **settings) as model,
        openai.AsyncOpenAI(base_url=f"{model.url}/v1", api_key="key", max_retries=0) as client,
    ):
        yield model, client


def translate(**body):
    return ResponsesRequest.parse(json.dumps(body).encode(), ("tiny",)).requests[0]


async def raw_events(client, **request):
    create = client.responses.with_streaming_response.create
    async with create(model="tiny", stream=True, **request) as response:
        frames = [frame.split("\n") for frame in (await response.text()).strip().split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


async def both_ways(client, **request):
    """The response, which must be the same when it is put together from a stream."""
    raw = await client.responses.with_raw_response.create(model="tiny", **request)
    whole = Response.model_validate_json(raw.http_response.content)
    events = list(map(EVENT.validate_python, await raw_events(client, **request)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    streamed = events[-1].response.output
    assert [e.item for e in events if e.type == "response.output_item.done"] == streamed
    for n, (item, expected) in enumerate(zip(streamed, whole.output, strict=True)):
        ids = {"id", "call_id"}
        assert item.model_dump(exclude=ids) == expected.model_dump(exclude=ids)
        own = [e for e in events if getattr(e, "output_index", None) == n]
        assert (own[0].type, own[0].item.id) == ("response.output_item.added", item.id)
        if item.type != "tool_search_call":
            text = item.content[0].text if hasattr(item, "content") else None
            text = text or getattr(item, "input", None) or item.arguments
            assert "".join(e.delta for e in own if e.type.endswith(".delta")) == text
    return whole


def test_items_become_one_chat():
    request = translate(
        instructions="Be brief.",
        max_output_tokens=9,
        tools=[{"type": "web_search"}, SKY, PATCH, SEARCH, {"type": "tool_search"}],
        client_metadata={"a": "b"},
        input=[
            dict(role="developer", content=[dict(type="input_text", text=t) for t in "ab"]),
            dict(type="message", role="user", content=[IMAGE]),
            dict(type="reasoning", summary=[], encrypted_content=opaque_reasoning.encode("Hm é")),
            dict(type="web_search_call", id="ws_1", action={}),
            dict(role="assistant", content=[dict(type="output_text", text="Wait")]),
            dict(
                type="function_call", call_id="1", name="weather", namespace="sky", arguments="{}"
            ),
            dict(type="custom_tool_call", call_id="2", name="patch", input='"\n'),
            dict(type="tool_search_call", call_id="3", arguments={"city": "x"}),
            dict(type="function_call_output", call_id="1", output=[IMAGE]),
            dict(type="custom_tool_call_output", call_id="2", output="Done"),
            dict(type="tool_search_output", call_id="3", tools=[WEATHER, SKY]),
            dict(type="reasoning", summary=[], encrypted_content="from another service"),
            dict(role="developer", content="Later"),
            dict(role="user", content="And?"),
        ],
    )
    chat = request.chat
    assert [(m.role, m.tool_call_id, m.content) for m in chat.messages] == [
        ("system", "", "Be brief.\n\na\nb"),
        ("user", "", NOTE),
        ("assistant", "", "Wait"),
        ("tool", "1", NOTE),
        ("tool", "2", "Done"),
        ("tool", "3", "Tools found, which you can now call: weather, sky__weather"),
        ("developer", "", "Later"),
        ("user", "", "And?"),
    ]
    assert chat.messages[2].reasoning == "Hm é"
    assert [(c.id, c.name, json.loads(c.arguments)) for c in chat.messages[2].tool_calls] == [
        ("1", "sky__weather", {}),
        ("2", "patch", {"input": '"\n'}),
        ("3", "tool_search", {"city": "x"}),
    ]
    assert [tool.name for tool in chat.tools] == ["sky__weather", "patch", "tool_search", "weather"]
    assert chat.tools[0].description.count("Above.") == 1
    assert GRAMMAR["definition"] in chat.tools[1].description
    assert (request.stopping.max_tokens, request.stopping.max_tokens_is_ceiling) == (9, True)


def test_stored_reasoning_stays_readable():
    assert opaque_reasoning.decode("disagg.v1:SG0gw6k=") == "Hm é"
    assert opaque_reasoning.decode("disagg.v1:é") == opaque_reasoning.decode("SG0=") == ""


def test_tool_choice_names_one_tool_or_a_subset():
    request = dict(input="Hi", tools=[SKY, PATCH, WEATHER])
    chat = translate(**request, tool_choice=dict(type="custom", name="patch")).chat
    assert (chat.required_tool, len(chat.tools)) == ("patch", 3)
    subset = dict(
        type="allowed_tools", mode="required", tools=[dict(type="function", name="weather")]
    )
    only = translate(**request, tool_choice=subset).chat
    assert ([t.name for t in only.tools], only.tool_choice) == (["weather"], chat.tool_choice)


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": {"id": "c"}}, "conversation"),
        ({"background": True}, "background"),
        ({"n": 2}, "n"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"input": [5]}, "input[0]"),
        ({"input": [{"type": ["message"]}]}, "input[0].type"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": [SKY, WEATHER | {"name": "sky__weather"}]}, "tools"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ],
)
def test_a_refusal_names_its_field(fields, param):
    with pytest.raises(ApiError) as refusal:
        translate(**{"input": "Hi"} | fields)
    assert refusal.value.param == param and str(refusal.value).startswith(param)


def test_a_custom_tools_input_survives_any_chunking():
    draw = random.Random(0)
    for _ in range(300):
        text = "".join(draw.choices('a"\\\n\x00é😀u}', k=draw.randrange(12)))
        key = draw.choice(["input", "input", "patch"])
        arguments = json.dumps({key: text}, ensure_ascii=draw.random() < 0.5)
        cuts = sorted(draw.choices(range(len(arguments)), k=6))
        reader = CustomInput()
        pieces = [
            reader.push(arguments[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)
        ]
        whole, rest = reader.finish(arguments)
        assert whole == "".join(pieces) + rest == text
        assert key != "input" or not rest


def test_a_bad_escape_does_not_cut_a_custom_tools_input():
    text = r"rm a\ b \ud83d! \udc00 \u12 c"
    arguments = f'{{"input": "{text}"}}'
    for chunks in ([arguments], arguments):
        reader = CustomInput()
        assert "".join(map(reader.push, chunks)) == reader.finish(arguments)[0] == text


@on_a_loop
async def test_a_reply_is_the_same_whole_and_streamed(folder, monkeypatch):
    async with serving(folder, monkeypatch) as (model, client):
        calls = (
            call("sky__weather", city="Oslo"),
            call("patch", input='a\n"é"'),
            call("tool_search", city="x"),
        )
        model.says("Hm.</think>Wait" + "".join(calls))
        request = dict(input="Rain? " * 9, tools=[SKY, PATCH, SEARCH, {"type": "web_search"}])
        request |= dict(reasoning={"effort": "low"}, include=["reasoning.encrypted_content"])
        response = await both_ways(client, **request, max_output_tokens=32000)
        reasoning, _, function, custom, search = response.output
        assert (response.status, response.output_text) == ("completed", "Wait")
        assert (
            reasoning.content[0].text
            == opaque_reasoning.decode(reasoning.encrypted_content)
            == "Hm."
        )
        assert (function.namespace, function.name) == ("sky", "weather")
        assert json.loads(function.arguments) == {"city": "Oslo"}
        assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", 'a\n"é"')
        assert (search.execution, search.arguments) == ("client", {"city": "x"})
        assert [tool.type for tool in response.tools] == ["namespace", "custom", "tool_search"]

        cut = await both_ways(client, **request, max_output_tokens=30)
        assert cut.incomplete_details.reason == "max_output_tokens"
        assert [item.status for item in cut.output] == ["completed", "completed", "incomplete"]
        usage = cut.usage
        request.pop("include")
        count = await client.responses.input_tokens.count(model="tiny", **request)
        assert (usage.input_tokens, usage.output_tokens) == (count.input_tokens, 30)
        assert usage.input_tokens_details.cached_tokens == (usage.input_tokens - 1) // 16 * 16
        assert usage.output_tokens_details.reasoning_tokens == 4

        class Answer(pydantic.BaseModel):
            sure: bool

        model.says("Not JSON")
        parsed = await client.responses.parse(model="tiny", input="Sure?", text_format=Answer)
        assert isinstance(parsed.output_parsed, Answer)
        for fields, param, code in (
            ({"input": "a" * 9999}, "input", "context_length_exceeded"),
            ({"input": []}, "input", None),
            ({"input": "a", "tool_choice": {"type": "web_search"}}, "tool_choice", None),
        ):
            with pytest.raises(openai.BadRequestError) as refusal:
                await client.responses.create(model="tiny", stream=True, **fields)
            assert (refusal.value.param, refusal.value.code) == (param, code)


@on_a_loop
async def test_a_stalled_stream_stays_alive_and_then_reports_its_failure(folder, monkeypatch):
    monkeypatch.setattr(sse, "KEEPALIVE_SECONDS", 0.01)
    async with serving(folder, monkeypatch, drain_seconds=0) as (model, client):
        model.fleet.hold_after("decode", 3)
        raw = asyncio.create_task(raw_events(client, input="Hi"))
        await until(lambda: model.fleet.engine("decode").scheduler.admitted)
        stream, seen = await client.responses.create(model="tiny", input="Hi", stream=True), []
        with pytest.raises(openai.APIError, match="shutting down"):
            async for event in stream:
                seen.append(event.type)
                if seen.count("response.in_progress") == 9:
                    drain = asyncio.create_task(model.fleet.gateway.drain())
        await drain
        last = EVENT.validate_python((await raw)[-1])
        assert (last.type, last.response.error.code) == ("response.failed", "server_error")
