"""Trace replay and the OpenAI backend of `disagg bench`."""

import asyncio
import json
import math
import time

import httpx
import pytest

from disagg.bench import replay
from disagg.bench.backends import Model, OpenAiBackend, Reply
from disagg.bench.replay import Replay, TraceLoad
from disagg.bench.trace import read_trace
from disagg.common.errors import DisaggError
from tests.support.fleet import local_fleet, on_a_loop
from tests.support.service import disagg
from tests.support.tokenizer import with_tokenizer


def request(t, tokens, ids, out=64, **more):
    return {"t": t, "type": "s", "in": tokens, "out": out, "hash_ids": ids} | more


def line(milliseconds, tokens, ids):
    entry = dict(timestamp=milliseconds, input_length=tokens, output_length=64, hash_ids=ids)
    return json.dumps(entry) + "\n"


@pytest.fixture
def agents(tmp_path):
    """Two equal files, whose ids are their own. The last request parts from the one before."""
    helper = {"t": 5, "type": "subagent", "requests": [request(0, 192, [1, 8, 9], out=0)]}
    requests = [
        request(0, 140, [1, 2], api_time=2),
        helper,
        request(50, 256, [1, 2, 3, 4], think_time=40, api_time=1),
        request(900, 330, [1, 2, 3, 5, 6]),
    ]
    (folder := tmp_path / "agents").mkdir()
    for name in "ab":
        (folder / f"{name}.json").write_text(json.dumps(dict(block_size=64, requests=requests)))
    return folder


class Recorder:
    def __init__(self):
        self.prompts, self.lengths = [], []

    async def complete(self, prompt, max_tokens, temperature, seed):
        self.prompts.append(prompt)
        self.lengths.append(max_tokens)
        return Reply(arrivals=[time.perf_counter()])


async def play(path, limit=None, **options):
    server, options = Recorder(), dict(speedup=math.inf, concurrency=1) | options
    load = TraceLoad(server, Model("", 1 << 30, limit), read_trace(path), Replay(**options))
    server.timings, _ = await load.run(lambda count: None)
    return server, load.figures()


def shared(a, b):
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)


@on_a_loop
async def test_prompts_share_what_their_ids_do_within_a_file(agents):
    server, figures = await play(agents)
    first, helper, second, third, other, *_ = prompts = server.prompts
    assert list(map(len, prompts)) == [140, 192, 256, 330] * 2
    assert [shared(first, p) for p in (helper, second, other)] == [64, 128, 0]
    assert shared(second, third) == 192 and server.lengths == [64, 1, 64, 64] * 2
    assert figures["unlimited_cache_computed_tokens"] == 2 * (140 + 128 + 128 + 138)
    assert (await play(agents))[0].prompts == prompts
    assert shared((await play(agents, seed=1))[0].prompts[0], first) == 0


@on_a_loop
async def test_a_trace_is_scaled_and_what_does_not_fit_is_counted(agents):
    server, figures = await play(agents / "a.json", limit=40, block_tokens=8, page_size=16)
    assert list(map(len, server.prompts)) == [18, 24, 32] and server.lengths == [8, 1, 8]
    assert figures == {"unlimited_cache_computed_tokens": 18 + 24 + 16, "too_long": 1}
    assert len((await play(agents, turns=1))[0].prompts) == 2
    with pytest.raises(DisaggError, match="lower --block-tokens"):
        await play(agents, limit=100)


@on_a_loop
async def test_pauses_are_the_traces_sped_up_and_capped(agents, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(replay.asyncio, "sleep", lambda s: pauses.append(s) or sleep(0))
    await play(agents / "a.json", speedup=10, max_pause=60)
    assert sorted(pause for pause in pauses if pause > 0) == [0.3, 4, 60]


@on_a_loop
async def test_lines_start_by_the_clock_and_share_ids_across_the_file(tmp_path):
    lines = line(5000, 600, [0, 1]), line(7000, 1100, [0, 2, 3]), "\n", line(6000, 600, [0, 1])
    (file := tmp_path / "trace.jsonl").write_text("".join(lines))
    server, figures = await play(file, speedup=100, concurrency=None)
    first, again, other = server.prompts
    assert first == again and shared(first, other) == 512 and len(other) == 1100
    assert [timing.sent for timing in server.timings] == [0, 0.01, 0.02]
    assert server.timings[-1].arrivals[0] > 0.019
    assert figures["unlimited_cache_computed_tokens"] == 600 + 8 + 588


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("t.jsonl", line(0, 9, [0]) + line(0, 2000, [0]), "line 2: a request of 2000 tokens has 1"),
        ("t.jsonl", line(-1, 9, [0]), "line 1: timestamp"),
        ("t.jsonl", "{", "line 1 is not JSON"),
        ("t.jsonl", "", "has no requests"),
        ("t.json", line(0, 9, [0]) * 2, "must end in .jsonl"),
        ("t.json", '{"block_size": 64, "requests": [{"t": 0}]}', r"requests\.0\.request\.in: "),
        ("t.json", None, "No such file"),
    ],
)
def test_a_bad_trace_is_refused_with_its_place(tmp_path, name, text, complaint):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(DisaggError, match=complaint):
        read_trace(tmp_path / name)


async def complete_from(status, **answer):
    transport = httpx.MockTransport(lambda _: httpx.Response(status, **answer))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        return await OpenAiBackend(client, "any").complete([1], 5, 0, 0)


def events(*chunks):
    return "".join(f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n" for chunk in chunks)


@on_a_loop
async def test_a_server_that_gives_only_text_is_counted_by_its_usage():
    start = {"choices": [{"text": "a\u2028"}]}
    end = {"choices": [{"text": "b", "finish_reason": "length"}]}
    usage = {"choices": [], "usage": {"completion_tokens": 5, "prompt_tokens_details": None}}
    reply = await complete_from(200, text=events(start, end, usage) + "data: [DONE]\n\n")
    assert (len(reply.arrivals), reply.token_ids, reply.cached_tokens) == (5, [], None)
    for status, answer, complaint in [
        (200, dict(text=events(start)), "ended before"),
        (200, dict(text=events(start, {"error": {"message": "gone"}})), "^gone"),
        (200, dict(text="data: <html>\n"), "not the OpenAI API's"),
        (429, dict(json={"error": {"message": "full"}}), "429: full"),
        (502, dict(text="<html>"), "502: Bad Gateway"),
    ]:
        with pytest.raises(DisaggError, match=complaint):
            await complete_from(status, **answer)


@on_a_loop
async def test_a_roomy_service_computes_what_an_unlimited_cache_would(checkpoint, agents, tmp_path):
    report = tmp_path / "run.json"
    flags = "--trace", agents, "--block-tokens", 16, "--speedup", "inf", "--json", report
    async with local_fleet(with_tokenizer(checkpoint("llama"), tmp_path)) as fleet:
        for seed, backend in enumerate(["grpc", "openai"]):
            where = "--address", fleet.gateway.http_address, "--backend", backend
            more = "--vocab-size", 256, "--seed", seed
            done = await asyncio.to_thread(disagg, "bench", *flags, *where, *more)
            assert done.returncode == 0, done.stdout + done.stderr
            assert "268 of 460 prompt" in done.stdout and "1.00 times that" in done.stdout
            figures = json.loads(report.read_text())
            assert (figures["completed"], figures["computed_tokens"]) == (
                8,
                2 * (35 + 32 + 32 + 35),
            )
            assert figures["output_tokens_per_s"] * figures["seconds"] == pytest.approx(2 * 49)
