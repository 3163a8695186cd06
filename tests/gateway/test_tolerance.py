"""What the chat APIs ignore, replace with a note, or refuse, and how that is logged."""

import json

import aiohttp
import pytest

from disagg.client import AsyncClient, RequestError
from disagg.gateway.api import tolerance
from disagg.gateway.api.errors import ApiError
from disagg.gateway.api.openai.requests import ChatRequest
from tests.support.fleet import local_fleet, on_a_loop
from tests.support.tokenizer import END, with_end_token

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
NOTE = "[image omitted: you can read only text]"
HELLO = [{"role": "user", "content": "Hello"}]


def text(words):
    return {"type": "text", "text": words}


def chat(messages=HELLO, **fields):
    body = json.dumps(dict(fields, messages=messages)).encode()
    return ChatRequest.parse(body, ("tiny",)).requests[0]


def logged(caplog, message):
    return [record.fields for record in caplog.records if record.getMessage() == message]


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(tolerance, "_logged", set())


def test_text_parts_are_joined_with_newlines():
    request = chat([{"role": "user", "content": [text("Say note"), text("book")]}])
    assert request.chat.messages[0].content == "Say note\nbook"


def test_reasoning_among_an_assistants_parts_stays_reasoning():
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "reasoning", "text": "."}, text("Hi")]
    (message,) = chat([{"role": "assistant", "content": parts}]).chat.messages
    assert (message.reasoning, message.content) == ("Hm.", "Hi")


def test_an_unknown_field_changes_nothing_and_is_logged_once(caplog):
    for _ in range(2):
        assert chat([HELLO[0] | {"mood": "hush"}], flavour="hush", absent=None) == chat()
    names = [line["name"] for line in logged(caplog, "part of a request is ignored")]
    assert names == ["ChatRequest.flavour", "Message.mood"]


def test_unknown_fields_cannot_flood_the_log(caplog, monkeypatch):
    monkeypatch.setattr(tolerance, "MAX_LOGGED", 5)
    for n in range(9):
        chat(**{str(n) * 999: 1})
    lines = logged(caplog, "part of a request is ignored")
    assert [len(line["name"]) for line in lines] == [80] * 5


def test_only_an_image_in_the_newest_user_message_is_refused():
    earlier = [
        {"role": "user", "content": [text("Look"), IMAGE]},
        {"role": "user", "content": "Never mind"},
        {"role": "tool", "content": [IMAGE]},
    ]
    contents = [message.content for message in chat(earlier).chat.messages]
    assert contents == [f"Look\n{NOTE}", "Never mind", NOTE]
    with pytest.raises(ApiError, match="image_url") as refusal:
        chat([*earlier, earlier[0]])
    assert refusal.value.param == "messages[3].content[1].type"


@pytest.mark.parametrize(
    "fields, variables",
    [
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low", "enable_thinking": True}),
        ({"reasoning": {"enabled": False}}, {"enable_thinking": False}),
        ({"enable_thinking": True, "chat_template_kwargs": {"thinking": 0}}, {"thinking": 0}),
        (
            {"thinking": {"type": "disabled", "clear_thinking": False}, "enable_thinking": True},
            {"enable_thinking": False, "clear_thinking": False},
        ),
    ],
)
def test_reasoning_switches_reach_the_template(fields, variables):
    assert json.loads(chat(**fields).chat.template_kwargs) == variables


@on_a_loop
async def test_max_tokens_is_a_ceiling_and_refusals_are_logged(checkpoint, tmp_path, caplog):
    template = "{{ messages[0].content }}{{ raise_exception(messages[0].content) if fail }}"
    folder = with_end_token(checkpoint, tmp_path, "llama", template=template)
    async with (
        local_fleet(folder, max_model_len=64, api_key=("key",)) as fleet,
        aiohttp.ClientSession(fleet.gateway.http_url) as session,
    ):

        async def post(key="key", **fields):
            body, headers = {"messages": HELLO} | fields, {"x-api-key": key}
            async with session.post("/v1/chat/completions", json=body, headers=headers) as reply:
                return await reply.json()

        reply = await post(max_tokens=32000, logit_bias={END: -100})
        assert reply["usage"]["total_tokens"] == 64
        assert reply["choices"][0]["finish_reason"] == "length"
        async with AsyncClient(fleet.gateway.grpc_address, api_key="key") as client:
            with pytest.raises(RequestError, match="max_tokens is 32000"):
                await client.generate(HELLO, max_tokens=32000)

        secret = [{"role": "user", "content": "hush"}]
        reply = await post(messages=secret, chat_template_kwargs={"fail": True})
        assert "hush" in reply["error"]["message"]
        await post(temperature=-1)
        await post(bad_words=["hush"])
        await post(key="hush")
        with pytest.raises(RequestError, match="API key"):
            await fleet.client.generate(HELLO)
    lines = logged(caplog, "request refused")
    assert [line.get("status") for line in lines] == [400, 400, 400, 401, None]
    causes = "ChatError", "temperature is -1", "bad_words is not supported", "API key", "API key"
    assert all(cause in line["cause"] for cause, line in zip(causes, lines, strict=True))
    assert "hush" not in str([getattr(record, "fields", "") for record in caplog.records])
