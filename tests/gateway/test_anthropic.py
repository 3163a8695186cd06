"""/v1/messages, checked against the types of Anthropic's own client."""

import asyncio
import contextlib
import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from disagg.gateway.api import opaque_reasoning, sse
from disagg.gateway.api.anthropic.request import MessagesRequest
from disagg.gateway.api.anthropic.writer import MessageWriter
from disagg.gateway.api.errors import ApiError
from disagg.v1 import inference_pb2 as pb
from tests.support.agents import CITY, agent_model, call, scripted_model
from tests.support.fleet import on_a_loop

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
HELLO = [{"role": "user", "content": "Hello there, how are you today?"}]
REQUEST = dict(model="tiny", messages=HELLO, max_tokens=999)
WEATHER = dict(name="weather", input_schema=CITY)
IMAGE = dict(type="image", source=dict(type="base64", media_type="image/png", data="AAAA"))
PDF = IMAGE | {"type": "document"}


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return agent_model(checkpoint, tmp_path_factory.mktemp("agent"))


@contextlib.asynccontextmanager
async def serving(folder, monkeypatch, **settings):
    async with (
        scripted_model(folder, monkeypatch, api_key=("key",), **settings) as model,
        anthropic.AsyncAnthropic(base_url=model.url, api_key="key", max_retries=0) as client,
    ):
        yield model, client


def text(words, **more):
    return dict(type="text", text=words, **more)


def translate(**fields):
    return MessagesRequest.parse(json.dumps(REQUEST | fields).encode(), ("tiny",)).requests[0]


async def both_ways(client, **fields):
    """The message that the client puts together from a stream, which must equal the whole one."""
    request = REQUEST | fields
    raw = await client.messages.with_raw_response.create(**request)
    whole = Message.model_validate_json(await raw.read())
    async with client.messages.stream(**request) as stream:
        events = [event async for event in stream]
        message = await stream.get_final_message()
    assert (events[0].type, events[-1].type) == ("message_start", "message_stop")
    for event in events:
        if event.type in ("content_block_start", "content_block_delta", "message_delta"):
            EVENT.validate_python(event.to_dict())
    blocks = [
        [b.model_dump(exclude={"id"}, exclude_none=True) for b in m.content]
        for m in (message, whole)
    ]
    assert blocks[0] == blocks[1]
    assert (message.stop_reason, message.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    return message


def test_blocks_become_one_chat():
    document = dict(type="document", title="Notes", source=dict(type="text", data="a b"))
    request = translate(
        system=[text("x-anthropic-billing-header: 1"), text("Be", cache_control={}), text("brief")],
        tools=[WEATHER, dict(type="web_search_20250305", name="web_search")],
        tool_choice=dict(type="tool", name="weather", disable_parallel_tool_use=True),
        metadata={"user_id": "me"},
        context_management={"edits": []},
        messages=[
            dict(role="user", content=[IMAGE, PDF, document]),
            dict(role="assistant", content=[
                dict(type="redacted_thinking", data="?"),
                dict(type="thinking", thinking="", signature=opaque_reasoning.encode("Hm")),
                dict(type="server_tool_use", id="s", name="web_search", input={}),
                text("Wait"),
            ]),
            dict(role="assistant", content=[
                dict(type="tool_use", id=n, name="weather", input={"city": n}) for n in "12"
            ]),
            dict(role="user", content=[
                text("And?"),
                dict(type="tool_result", tool_use_id="1", content=[text("See"), IMAGE]),
                dict(type="tool_result", tool_use_id="2", content="no city", is_error=True),
            ]),
            dict(role="assistant", content=""),
        ],
    )  # fmt: skip
    chat, note = request.chat, "[{} omitted: you can read only text]".format
    assert [(m.role, m.tool_call_id, m.content) for m in chat.messages] == [
        ("system", "", "Be\nbrief"),
        ("user", "", f"{note('image')}\n{note('document')}\nNotes\na b"),
        ("assistant", "", "Wait"),
        ("tool", "1", f"See\n{note('image')}"),
        ("tool", "2", "Error: no city"),
        ("user", "", "And?"),
    ]
    reply = chat.messages[2]
    assert (reply.reasoning, reply.tool_calls[1].arguments) == ("Hm", '{"city": "2"}')
    assert [tool.name for tool in chat.tools] == [chat.required_tool] == ["weather"]
    assert not chat.parallel_tool_calls and not chat.continue_final_message


@pytest.mark.parametrize(
    "fields, variables",
    [
        ({}, {"enable_thinking": False}),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"enable_thinking": True}),
        (
            {"output_config": {"effort": "low"}},
            {"enable_thinking": True, "reasoning_effort": "low"},
        ),
    ],
)
def test_the_model_thinks_only_when_asked(fields, variables):
    assert json.loads(translate(**fields).chat.template_kwargs) == variables


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [PDF]}]}, "messages[0].content[0].type"),
        (
            {"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]},
            "messages[0].content[0].tool_use_id",
        ),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"thread": {"id": "t"}}, "thread"),
    ],
)
def test_a_refusal_names_its_field(fields, param):
    with pytest.raises(ApiError) as refusal:
        translate(**fields)
    assert refusal.value.param == param and str(refusal.value).startswith(param)


def test_text_that_arrives_with_a_calls_last_piece_does_not_split_the_call():
    writer = MessageWriter("tiny", omits_thinking=False)
    writer.push(pb.GenerateResponse(tool_call_deltas=[dict(id="1", name="a", arguments='{"x": ')]))
    pieces = [dict(arguments="1}"), dict(index=1, id="2", name="b"), dict(index=1, arguments="{}")]
    finish = pb.Finish(reason=pb.FINISH_REASON_STOP)
    writer.push(pb.GenerateResponse(text="And", tool_call_deltas=pieces, finish=finish))
    assert [b.get("input", b.get("text")) for b in writer.body()["content"]] == [
        {"x": 1},
        "And",
        {},
    ]


@pytest.mark.parametrize("arguments", ['{"path": "a", "dry_run": tr', '{"path": "a", "n": NaN'])
def test_a_call_with_broken_arguments_is_not_offered_for_use(arguments):
    writer, piece = MessageWriter("tiny", False), dict(id="1", name="erase", arguments=arguments)
    finish = pb.Finish(reason=pb.FINISH_REASON_STOP)
    *_, delta, _ = writer.push(pb.GenerateResponse(tool_call_deltas=[piece], finish=finish))
    body = json.loads(json.dumps(writer.body(), allow_nan=False))
    assert body["stop_reason"] == delta["delta"]["stop_reason"] == "max_tokens"


@on_a_loop
async def test_a_reply_is_the_same_whole_and_streamed(folder, monkeypatch):
    async with serving(folder, monkeypatch) as (model, client):
        model.says("Hm.</think>Wait" + call("weather", city="Oslo") + call("weather", city="Rome"))
        request = dict(tools=[WEATHER], thinking={"type": "enabled", "budget_tokens": 1024})
        message = await both_ways(client, **request)
        thinking, wait, *uses = message.content
        assert (thinking.thinking, wait.text, message.stop_reason) == ("Hm.", "Wait", "tool_use")
        assert [use.input for use in uses] == [{"city": "Oslo"}, {"city": "Rome"}]
        usage = message.usage
        count = await client.messages.count_tokens(model="tiny", messages=HELLO, **request)
        assert usage.input_tokens + usage.cache_read_input_tokens == count.input_tokens
        assert usage.cache_read_input_tokens == (count.input_tokens - 1) // 16 * 16
        first, *_ = [
            e async for e in await client.messages.create(**REQUEST | request, stream=True)
        ]
        assert first.message.usage.input_tokens == usage.input_tokens

        request["thinking"] |= {"display": "omitted"}
        cut = await both_ways(client, **request, max_tokens=25)
        assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 25)
        assert [block.type for block in cut.content] == ["thinking", "text", "tool_use"]
        hidden = cut.content[0]
        assert (hidden.thinking, opaque_reasoning.decode(hidden.signature)) == ("", "Hm.")

        model.says(" fine. Bye")
        prefilled = [*HELLO, {"role": "assistant", "content": "I am"}]
        message = await both_ways(client, messages=prefilled, stop_sequences=["!", "."])
        assert model.prompts[-1].endswith("today?<assistant>I am")
        assert (message.content[0].text, message.stop_sequence) == (" fine", ".")
        assert message.stop_reason == "stop_sequence"
        assert (await both_ways(client)).stop_reason == "end_turn"

        class Answer(pydantic.BaseModel):
            sure: bool

        model.says("Hm.</think>Not JSON")
        parsed = await client.messages.parse(**REQUEST, output_format=Answer)
        assert isinstance(parsed.parsed_output, Answer)


@on_a_loop
async def test_errors_and_pings_have_anthropics_shape(folder, monkeypatch):
    monkeypatch.setattr(sse, "KEEPALIVE_SECONDS", 0.01)
    async with serving(folder, monkeypatch, drain_seconds=0) as (model, client):
        long = [{"role": "user", "content": "a" * 9999}]
        for key, fields, status, kind, words in (
            ("no", {}, 401, "authentication_error", "the API key"),
            ("key", {"model": "other"}, 404, "not_found_error", "the model other"),
            ("key", {"stop_sequences": [""]}, 400, "invalid_request_error", "stop_sequences"),
            ("key", {"messages": long}, 400, "invalid_request_error", "prompt is too long"),
        ):
            with pytest.raises(anthropic.APIStatusError) as refusal:
                await client.with_options(api_key=key).messages.create(
                    **REQUEST | fields, stream=True
                )
            body = anthropic.types.ErrorResponse.model_validate(refusal.value.body)
            assert (refusal.value.status_code, body.error.type) == (status, kind)
            assert body.error.message.startswith(words)
        count = await client.messages.count_tokens(model="tiny", messages=long)
        assert count.input_tokens == len("<user><assistant>") + 9999

        model.fleet.hold_after("decode", 3)
        lines = []
        async with client.messages.with_streaming_response.create(
            **REQUEST, stream=True
        ) as response:
            async for line in response.iter_lines():
                lines.append(line)
                if line == "event: ping" and lines.count(line) == 1:
                    drain = asyncio.create_task(model.fleet.gateway.drain())
        await drain
        assert (lines[0], lines[-3]) == ("event: message_start", "event: error")
        assert json.loads(lines[-2].removeprefix("data: "))["error"]["type"] == "overloaded_error"
