"""The gRPC and HTTP contract, through real workers."""

import asyncio
import json
import math
import threading
import time

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from disagg.client import RequestError
from disagg.common.metrics import STAGES
from tests.oracle.tiny_models import prompt
from tests.support.engines import after_read, before_forward
from tests.support.fleet import get, local_fleet, on_a_loop, until
from tests.support.tokenizer import with_tokenizer

Code = grpc.StatusCode


@pytest.fixture
def folder(checkpoint, tmp_path):
    return with_tokenizer(checkpoint("kimi_linear"), tmp_path)


def script(fleet, text, prompt_length):
    """Make both workers say `text`, a byte a token."""
    said = text.encode()

    def say(plan, tokens):
        draws = [work.draw for work in plan if work.draw]
        return [t._replace(id=said[d.number]) for t, d in zip(tokens, draws, strict=True)]

    for role in fleet.workers:
        after_read(fleet.engine(role).runner, say)
    return dict(prompt=prompt(prompt_length), max_tokens=len(said))


@on_a_loop
async def test_bad_requests_name_the_field_and_the_limit(folder):
    cases = [
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        ([1, 256], {}, "token 256; the vocabulary has 256"),
        ([1] * 100, {}, "prompt has 100 tokens; max_model_len is 100"),
        ([1] * 90, dict(max_tokens=11), "max_tokens is 11 .* max_model_len is 100"),
        ([{"role": "cat", "content": "hi"}], {}, "chat: no role cat"),
        ("a", dict(max_tokens=0), "max_tokens must be at least 1"),
        ("a", dict(temperature=-1), "temperature is -1"),
        ("a", dict(temperature=math.inf), "temperature is inf"),
        ("a", dict(top_p=0), "top_p is 0"),
        ("a", dict(top_p=math.nan), "top_p is nan"),
        ("a", dict(min_p=1.5), "min_p is 1.5"),
        ("a", dict(repetition_penalty=0), "repetition_penalty is 0"),
        ("a", dict(presence_penalty=3), "presence_penalty is 3"),
        ("a", dict(frequency_penalty=math.nan), "frequency_penalty is nan"),
        ("a", dict(stop=[""]), "stopping.stop"),
        ("a", dict(stop_token_ids=[999]), "stop_token_ids has token 999"),
        ("a", dict(stop=["x"] * 257), "stopping.stop has 257 strings; the limit is 256"),
        ("a", dict(stop=["x" * 1025]), "stopping.stop: .* 1 to 1024 characters"),
        ("a", dict(stop_token_ids=[1] * 65537), "stop_token_ids has 65537 tokens; .* 65536"),
        ("a", dict(request_id="x" * 4097), "request_id has 4097 characters; the limit is 4096"),
        ("a", dict(cache_salt="x" * 4097), "cache_salt has 4097 characters"),
        ("a" * 100, {}, "prompt has 100 tokens; max_model_len is 100"),
        ("a" * (1 << 21), {}, "text has 2097152 characters; .* the limit is 1048576"),
        ([{"role": "user", "content": ""}] * 65537, {}, "chat.messages has 65537 .* 65536"),
        ([{"role": "猫" * 50_000, "content": ""}], {}, "chat: no role 猫猫"),
        ("a", dict(logprobs=257), "logprobs is 257; the limit is 256"),
    ]
    async with local_fleet(folder, max_model_len=100) as fleet:
        for text, options, named in cases:
            with pytest.raises(RequestError, match=named) as raised:
                await fleet.client.generate(text, **options)
            assert raised.value.code == Code.INVALID_ARGUMENT
        unbounded = await fleet.client.generate([1] * 90)
        assert (len(unbounded.token_ids), unbounded.finish_reason) == (10, "length")


@on_a_loop
async def test_messages_that_are_no_request(folder):
    async with (
        local_fleet(folder) as fleet,
        grpc.aio.insecure_channel(fleet.gateway.grpc_address) as channel,
    ):
        generate = channel.unary_stream("/disagg.v1.Inference/Generate")
        cases = [
            (b"\x12\x02\xff\xfe", Code.INVALID_ARGUMENT, "not UTF-8"),
            (b"\x12\x7fcut short", Code.INVALID_ARGUMENT, "no GenerateRequest"),
            (b"", Code.INVALID_ARGUMENT, "prompt is empty"),
            (bytes((16 << 20) + 1), Code.RESOURCE_EXHAUSTED, str(16 << 20)),
        ]
        for message, code, named in cases:
            call = generate(message)
            assert await call.code() == code and named in await call.details()
        assert len((await fleet.client.generate("still here", max_tokens=2)).token_ids) == 2


@on_a_loop
async def test_a_model_without_a_tokenizer_serves_ids(checkpoint):
    async with local_fleet(checkpoint("llama")) as fleet:
        completion = await fleet.client.generate([1, 2], max_tokens=3)
        assert (len(completion.token_ids), completion.text, completion.logprobs) == (3, "", [])
        with pytest.raises(RequestError, match="no tokenizer"):
            await fleet.client.generate("hello")


@on_a_loop
async def test_text_chat_and_tokens_are_one_prompt(folder):
    prompts = "<user>hé<bot>", [{"role": "user", "content": "hé"}], list("<user>hé<bot>".encode())
    async with local_fleet(folder) as fleet:
        results = [await fleet.client.generate(p, seed=5, max_tokens=8) for p in prompts]
        assert results[0].token_ids == results[1].token_ids == results[2].token_ids
        assert results[0].text == bytes(results[0].token_ids).decode(errors="replace")
        unseeded = await fleet.client.generate(prompts[0], temperature=9, max_tokens=8)
        again = await fleet.client.generate(prompts[0], temperature=9, max_tokens=8)
        assert unseeded.token_ids != again.token_ids


@on_a_loop
async def test_seeded_sampling_is_the_same_with_and_without_a_kv_transfer(folder):
    options = dict(seed=9, top_p=0.9, repetition_penalty=1.5, frequency_penalty=2, max_tokens=30)
    async with local_fleet(folder) as fleet:
        split = await fleet.client.generate(prompt(30), **options)
        await fleet.kill("prefill")
        local = await fleet.client.generate(prompt(30), **options)
    assert (split.usage.transferred_tokens, local.usage.transferred_tokens) == (30, 0)
    assert split.token_ids == local.token_ids


@on_a_loop
async def test_the_first_token_may_end_the_request(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, ord("!")]}))
    async with local_fleet(folder) as fleet:
        asked = script(fleet, "!abc", 20)
        cases = [
            ({}, "stop", "", 1),
            (dict(ignore_eos=True, max_tokens=1), "length", "!", 1),
            (dict(ignore_eos=True, max_tokens=2), "length", "!a", 2),
            (dict(ignore_eos=True, stop_token_ids=[ord("b")]), "stop", "!a", 3),
            (dict(ignore_eos=True, stop="!"), "stop", "", 1),
        ]
        for options, reason, text, count in cases:
            done = await fleet.client.generate(**asked | options)
            assert (done.finish_reason, done.text) == (reason, text)
            assert len(done.token_ids) == done.usage.completion_tokens == count
            await until(fleet.idle)


@on_a_loop
async def test_a_character_and_a_stop_string_across_the_kv_transfer(folder):
    async with local_fleet(folder) as fleet:
        asked = script(fleet, "€uro zone", 20)
        texts = [response.text async for response in fleet.client.stream(**asked)]
        assert texts[0] == "" and "".join(texts) == "€uro zone"
        stopped = await fleet.client.generate(**asked, stop=["o z", "never"], logprobs=0)
        assert (stopped.text, stopped.finish_reason) == ("€ur", "stop")
        assert bytes(stopped.token_ids).decode() == "€uro z" and len(stopped.logprobs) == 8
        assert (await fleet.client.generate(**asked, stop="zones")).text == "€uro zone"


@on_a_loop
async def test_generation_config_fills_unset_fields(folder):
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "temperature": 5.0}))
    async with local_fleet(folder) as fleet:
        default, greedy, free = [
            (await fleet.client.generate(prompt(9), max_tokens=12, **options)).token_ids
            for options in ({}, dict(temperature=0), dict(top_k=0))
        ]
    assert default == greedy != free


@on_a_loop
async def test_cancels_deadlines_and_a_full_queue(folder):
    async with local_fleet(folder, max_seqs=1, max_queue=1) as fleet:
        fleet.slow_down("decode", 0.05)
        running = fleet.client.stream([1])
        await anext(running)
        waiting = asyncio.create_task(fleet.client.generate([2], timeout=3))
        await until(lambda: fleet.engine("decode").scheduler.waiting)
        with pytest.raises(RequestError, match="--max-queue 1") as refused:
            await fleet.client.generate([3])
        assert refused.value.code == Code.RESOURCE_EXHAUSTED
        await running.aclose()
        with pytest.raises(RequestError) as late:
            await waiting
        assert late.value.code == Code.DEADLINE_EXCEEDED
        await until(fleet.idle)
        registry = fleet.gateway.core.metrics.registry
        assert registry.get_sample_value("disagg_requests_total", {"outcome": "cancelled"}) == 2


@pytest.mark.parametrize("role", ["prefill", "decode"])
@on_a_loop
async def test_non_finite_logits_are_an_internal_error(folder, role):
    async with local_fleet(folder) as fleet:
        fleet.engine(role).runner.model._vocabulary._embedding[:] = torch.nan
        with pytest.raises(RequestError, match="non-finite") as raised:
            await fleet.client.generate([1, 2], max_tokens=3)
        assert raised.value.code == Code.INTERNAL


@on_a_loop
async def test_metrics_cover_every_stage(folder):
    async with local_fleet(folder) as fleet:
        # A gateway that reads the first token late could get the others at once, and then has no
        # time left to give to decode. So they wait, for longer than the transfer can have taken.
        released, began = threading.Event(), time.perf_counter()
        before_forward(fleet.engine("decode").runner, lambda plan: released.wait(20))
        call = asyncio.create_task(fleet.client.generate(prompt(40), max_tokens=5))
        value = fleet.gateway.core.metrics.registry.get_sample_value
        await until(lambda: value("disagg_generated_tokens_total"))
        await until(lambda: any(r.pending for r in fleet.engine("decode").scheduler.admitted))
        await asyncio.sleep(time.perf_counter() - began)
        released.set()
        done = await call
        await until(fleet.idle)
        families = list(text_string_to_metric_families((await get(fleet, "metrics"))[1]))
    assert len({family.name for family in families}) == len(families)

    def total(name, **labels):
        found = [
            s.value
            for family in families
            for s in family.samples
            if s.name == f"disagg_{name}" and labels.items() <= s.labels.items()
        ]
        assert found, name
        return sum(found)

    assert set(done.stage_seconds) == set(STAGES) and min(done.stage_seconds.values()) > 0
    assert all(total("stage_seconds_count", stage=stage) == 1 for stage in STAGES)
    assert total("stage_seconds_sum") == pytest.approx(total("request_seconds_sum"))
    assert total("time_to_first_token_seconds_count") == total("requests_total") == 1
    assert (total("inter_token_seconds_count"), total("generated_tokens_total")) == (4, 5)
    assert total("prompt_tokens_total", source="transferred") == 40
    assert total("kv_transfer_bytes_total", transport="shm", role="decode", worker="decode") > 0
    for name in ("kv_transfer_failures", "migrations", "preemptions", "worker_restarts"):
        assert total(f"{name}_total") == 0
    for name in ("requests_waiting", "requests_running", "cache_usage_ratio"):
        assert total(name, role="prefill") == 0


@on_a_loop
async def test_health_reflection_status_and_model_info(folder):
    async with (
        local_fleet(folder) as fleet,
        grpc.aio.insecure_channel(fleet.gateway.grpc_address) as channel,
    ):
        health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.SERVING
        listing = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            iter([reflection_pb2.ServerReflectionRequest(list_services="")])
        )
        (services,) = [answer.list_services_response.service async for answer in listing]
        assert "disagg.v1.Inference" in [service.name for service in services]
        info = await fleet.client.model_info()
        assert (info.name, info.model_type) == ("tiny", "kimi_linear")
        assert (info.vocab_size, info.max_model_len) == (256, 1024)
        assert [(await get(fleet, route))[0] for route in ("health", "ready")] == [200, 200]

        stream = fleet.client.stream(prompt(20))
        await anext(stream)
        decode = json.loads((await get(fleet, "status"))[1])["workers"][1]
        assert (decode["role"], decode["state"], decode["slots_in_use"]) == ("decode", "ready", 1)
        assert decode["pages_in_use"] >= 2
        await stream.aclose()
