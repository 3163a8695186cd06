"""vLLM's request fields and serving settings, over HTTP and gRPC."""

import asyncio
import json
import re

import grpc
import openai
import pytest

from disagg.client import RequestError
from disagg.gateway.chat import formats
from disagg.gateway.chat.grammars.constraints import MAX_STRUCTURE, read_constraint
from disagg.gateway.errors import FieldError
from disagg.v1.inference_pb2 import GenerateRequest
from tests.gateway.test_openai import HELLO, TEMPLATE, TOOLS, serving
from tests.support.fleet import local_fleet, on_a_loop, until
from tests.support.tokenizer import END, with_end_token

GBNF = 'root ::= "(" root ")" | digits\ndigits ::= [0-9] [0-9]'
LARK = 'start: "(" start ")" | DIGITS\nDIGITS: /[0-9]{2}/'
STRUCTURES = [
    (dict(choice=["yes", 'yes "sir"', "né/\n\\"]), r'yes|yes "sir"|né/\n\\'),
    (dict(regex=r"^\d{3}/[a-c]{2}$"), r"[0-9]{3}/[a-c]{2}"),
    (dict(grammar=GBNF), r"\(*[0-9]{2}\)*"),
    (dict(grammar=LARK), r"\(*[0-9]{2}\)*"),
]


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    markers = filter(None, formats.GLM.markers)
    return with_end_token(checkpoint, tmp_path_factory.mktemp("glm"), "llama", markers, TEMPLATE)


async def chat(client, **fields):
    reply = await client.chat.completions.create(model="tiny", messages=HELLO, extra_body=fields)
    return reply.choices[0]


@on_a_loop
async def test_a_choice_a_regex_and_a_grammar_hold_the_text(folder):
    async with serving(folder) as (fleet, client):
        for structure, pattern in STRUCTURES:
            for seed in range(2):
                body = dict(structured_outputs=structure, seed=seed, max_tokens=200)
                plain = await client.completions.create(model="tiny", prompt="Hi", extra_body=body)
                direct = await fleet.client.generate(HELLO, seed=seed, **structure)
                for text in (plain.choices[0].text, (await chat(client, **body)).message.content):
                    assert re.fullmatch(pattern, text), structure
                assert re.fullmatch(pattern, direct.text) and direct.finish_reason == "stop"
                assert direct.text.count("(") == direct.text.count(")")
        for structure in ({"json": {"const": 7}}, {"json": '{"const": 7}'}):
            assert (await chat(client, structured_outputs=structure)).message.content == "7"

        fleet.script("Hmm, no.</think>maybe")
        for more in ({}, {"tools": TOOLS}):
            structure = dict(choice=["no", "maybe not"])
            reply = await chat(client, structured_outputs=structure, enable_thinking=True, **more)
            assert (reply.message.reasoning, reply.message.content) == ("Hmm, no.", "maybe not")


@on_a_loop
async def test_bad_structured_output_is_refused_by_name(folder):
    chain = "start: r0\n" + "".join(f'r{n}: "x" r{n + 1}\n' for n in range(9000)) + 'r9000: "y"'
    cases = [
        (dict(regex="(a"), ".regex", "invalid regex"),
        (dict(regex=r"(a)\1"), ".regex", "invalid regex"),
        (dict(regex=""), ".regex", "is empty"),
        (dict(choice=[]), ".choice", "at least 1"),
        (dict(choice=["x" * 1000] * 300), ".choice", "the limit is 262144"),
        (dict(grammar="root ::= missing"), ".grammar", "missing"),
        (dict(grammar='start: "a" }'), ".grammar", "}"),
        (dict(grammar=chain), ".grammar", f"the limit is {MAX_STRUCTURE}"),
        (dict(json={"type": "thing"}), ".json", "Invalid type"),
        (dict(regex="a", choice=["a"]), "", "must have one of"),
        (dict(structural_tag="{}"), ".structural_tag", "not supported"),
    ]
    async with serving(folder) as (fleet, client):
        for structure, part, cause in cases:
            with pytest.raises(openai.BadRequestError, match=cause) as refusal:
                await chat(client, structured_outputs=structure)
            assert refusal.value.param == "structured_outputs" + part
        with pytest.raises(RequestError, match="regex cannot go with json_schema") as refusal:
            await fleet.client.generate("a", regex="a", json_schema={})
        assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("name", "rT")
@pytest.mark.parametrize("groups", [0, 25])
def test_the_deepest_grammar_allowed_does_not_overflow_the_stack(name, groups):
    def chain(rules):
        body = '("x" ' * groups + '"x" {}' + ")?" * groups
        lines = (f"{name}{n}: {body.format(f'{name}{n + 1}')}\n" for n in range(rules))
        return GenerateRequest(grammar=f'start: {name}0\n{"".join(lines)}{name}{rules}: "y"')

    most = (MAX_STRUCTURE - 2) // (groups + 1)
    assert asyncio.run(asyncio.to_thread(read_constraint, chain(most)))
    with pytest.raises(FieldError, match="the limit is"):
        read_constraint(chain(most + 1))


@on_a_loop
async def test_nothing_stops_a_reply_before_min_tokens(folder):
    async with serving(folder) as (fleet, client):
        generate = fleet.client.generate
        eager = dict(logit_bias={END: 100, 97: 50})
        for count in (0, 1, 7):  # the first token is the prefill worker's
            reply = await generate(list(range(count, 40)), min_tokens=count, **eager)
            assert reply.token_ids == [97] * count + [END]
        reply = await generate("a", min_tokens=2, stop_token_ids=[98], logit_bias={98: 99, 97: 50})
        assert reply.token_ids == [97, 97, 98]
        assert (await generate("a", min_tokens=9, choice=["no"])).text == "no"
        with pytest.raises(RequestError, match="min_tokens is 5; the reply can have at most 4"):
            await generate("a", min_tokens=5, max_tokens=4)

        fleet.script("a.-b.-c.-d")
        for count, text in ((2, "a"), (3, "a.-b"), (5, "a.-b"), (6, "a.-b.-c")):
            assert (await chat(client, min_tokens=count, stop=".-")).message.content == text


@on_a_loop
async def test_a_queue_is_served_by_priority(folder):
    async with serving(folder, max_seqs=1) as (fleet, client):
        ended, scheduler = [], fleet.engine("decode").scheduler

        async def send(priority, over_http):
            options = dict(priority=priority, max_tokens=3, ignore_eos=True)
            await (chat(client, **options) if over_http else fleet.client.generate("a", **options))
            ended.append(priority)

        fleet.slow_down("decode")
        blocker = asyncio.create_task(fleet.client.generate("a", ignore_eos=True))
        await until(lambda: scheduler.admitted)
        calls = [asyncio.create_task(send(p, n % 2)) for n, p in enumerate([5, 3, 0, -2, -9])]
        await until(lambda: len(scheduler.waiting) == 5)
        blocker.cancel()
        await asyncio.gather(*calls)
        assert ended == [-9, -2, 0, 3, 5]


@on_a_loop
async def test_names_and_defaults_come_from_the_settings(folder):
    settings = dict(
        served_model_name=["tiny", "other/name"],
        default_chat_template_kwargs='{"thinking": true}',
        override_generation_config=dict(temperature=0, max_new_tokens=9),
    )
    async with serving(folder, **settings) as (fleet, client):
        assert [model.id async for model in client.models.list()] == ["tiny", "other/name"]
        assert (await client.models.retrieve("other/name")).id == "other/name"
        create = client.completions.create
        options = dict(prompt="a", max_tokens=50, extra_body=dict(ignore_eos=True))
        one, two = [await create(model=name, **options) for name in ("tiny", "other/name")]
        assert (one.choices, two.model, two.usage.completion_tokens) == (two.choices, "tiny", 9)
        with pytest.raises(openai.NotFoundError, match="has tiny, other/name"):
            await create(model="other", **options)
        fleet.script("x</think>y")
        assert (await chat(client)).message.reasoning == "x"
        assert (await chat(client, enable_thinking=False)).message.content.startswith("x")


@on_a_loop
async def test_the_servers_seed_repeats_a_run(folder):
    runs = []
    for _ in range(2):
        async with local_fleet(folder, seed=0) as fleet:
            options = dict(max_tokens=12, ignore_eos=True)
            runs.append([(await fleet.client.generate("a", **options)).token_ids for _ in "ab"])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


@on_a_loop
async def test_another_tokenizer_and_overrides_reach_gateway_and_workers(checkpoint, folder):
    bare = checkpoint("llama", vocab_size=288)
    before = (bare / "config.json").read_text()
    overrides = json.dumps(dict(eos_token_id=END, max_position_embeddings=99))
    async with local_fleet(bare, tokenizer=str(folder), hf_overrides=overrides) as fleet:
        assert (await fleet.client.model_info()).max_model_len == 99
        assert (await fleet.client.generate(HELLO, choice=["ok"])).token_ids == [*b"ok", END]
    assert (bare / "config.json").read_text() == before


@on_a_loop
async def test_only_pages_of_allowed_origins_may_read_a_reply(folder):
    page, allows = "https://a.example", "Access-Control-Allow-Origin"
    async with serving(folder, allowed_origins=json.dumps([page])) as (_, client):
        create = client.completions.with_raw_response.create
        request = dict(model="tiny", prompt="a", max_tokens=1)
        assert (await create(**request, extra_headers={"Origin": page})).headers[allows] == page
        with pytest.raises(openai.PermissionDeniedError, match="--allowed-origins") as refusal:
            await create(**request, extra_headers={"Origin": "https://b.example"})
        assert allows not in refusal.value.response.headers
