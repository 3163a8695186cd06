"""What one request may cost the gateway, and who may send one."""

import asyncio
import gzip
import json
import random
import subprocess
import sys
import threading
from array import array

import aiohttp
import grpc
import pytest

from disagg.client import RequestError
from disagg.common.rpc import CallError
from disagg.common.settings import GatewayConfig
from disagg.gateway import process, request_size, server
from disagg.gateway.api import reading
from disagg.gateway.api.writing import json_pieces
from disagg.gateway.chat import prompt
from disagg.gateway.request_size import Counts, TooLarge
from disagg.gateway.routing import admission
from disagg.v1.inference_pb2 import GenerateRequest
from tests.support.fleet import get, local_fleet, on_a_loop, until
from tests.support.tokenizer import with_end_token, with_tokenizer

MIB = 1 << 20
CHAT = dict(messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
ROUTES = "v1/chat/completions", "v1/messages", "v1/responses", "tokenize", "detokenize"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return with_tokenizer(checkpoint("llama"), tmp_path)


def body(**fields):
    return json.dumps(CHAT | fields).encode()


async def post(fleet, data, route=ROUTES[0], **headers):
    url = f"{fleet.gateway.http_url}/{route}"
    async with aiohttp.request("POST", url, data=data, headers=headers) as reply:
        return reply.status, await reply.text()


async def chunks(data):
    for start in range(0, len(data), 50_000):
        yield data[start : start + 50_000]


async def connect(fleet, sent=b""):
    reader, writer = await asyncio.open_connection(*fleet.gateway.http_sockets[0])
    writer.write(sent)
    return reader, writer


def unfinished(size):
    head = f"POST /{ROUTES[0]} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size + 1}\r\n\r\n"
    return head.encode() + b" " * size


@on_a_loop
async def test_a_body_past_the_limit_is_refused_however_it_is_sent(folder):
    async with local_fleet(folder, max_request_mib=1) as fleet:
        full = body(metadata="x" * (MIB - len(body(metadata=""))))
        assert (await post(fleet, chunks(full)))[0] == 200
        over, zipped = full + b" ", {"Content-Encoding": "gzip"}
        for route in ROUTES:
            for data, headers in ((over, {}), (chunks(over), {}), (gzip.compress(over), zipped)):
                status, text = await post(fleet, data, route, **headers)
                assert status == 413 and "--max-request-mib" in text
        with pytest.raises(RequestError) as refusal:
            await fleet.client.generate("x" * MIB)
        assert refusal.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert fleet.gateway.core.admission.memory.used == 0


@on_a_loop
async def test_counts_are_checked_before_a_body_is_parsed(folder):
    async with local_fleet(folder) as fleet:
        for item, count, cause in (
            (b"{}", request_size.MAX_OBJECTS, "objects"),
            (b'""', request_size.MAX_STRINGS, "strings"),
            (b"0", request_size.MAX_VALUES, "values"),
        ):
            status, text = await post(fleet, (item + b",") * (count + 1))  # no parser takes this
            assert status == 413 and f"more than {count} {cause}" in text


@pytest.mark.parametrize("seed", range(10))
def test_json_is_counted_alike_however_it_is_cut(seed):
    rng, counts, at = random.Random(seed), Counts(), 0
    texts = ["".join(rng.choices('\\"{[,x', k=rng.randrange(6))) for _ in range(50)]
    data = json.dumps([{text: [text]} for text in texts]).encode()
    while at < len(data):
        counts.add_json(data[at : (at := at + rng.randrange(1, 5))])
    assert (counts.objects, counts._strings, counts._values) == (101, 100, 49)


def test_grpc_messages_and_the_json_in_them_are_counted(monkeypatch):
    monkeypatch.setattr(request_size, "MAX_OBJECTS", 100)
    many = GenerateRequest(chat=dict(messages=[{"role": "user"}] * 100)).SerializeToString()
    with pytest.raises(TooLarge, match="more than 100 objects"):
        Counts().add_protobuf(memoryview(many))
    nested = GenerateRequest(chat=dict(tools=[{"parameters": json.dumps([[]] * 100)}]))
    with pytest.raises(TooLarge, match="more than 100 objects"):
        Counts().add_json_fields(nested)


@on_a_loop
async def test_unfinished_bodies_share_one_budget_and_give_it_back(folder):
    async with local_fleet(folder, max_request_mib=1, request_memory_mib=2) as fleet:
        memory, large = fleet.gateway.core.admission.memory, body(metadata="x" * 500_000)
        senders = [await connect(fleet, unfinished(900_000)) for _ in range(2)]
        await until(lambda: memory.used == 1_800_000)
        status, text = await post(fleet, large)
        assert status == 429 and "--request-memory-mib" in text
        assert (await post(fleet, body()))[0] == 200
        for _, writer in senders:
            writer.close()
        await until(lambda: memory.used == 0)
        assert (await post(fleet, large))[0] == 200


@on_a_loop
async def test_silent_connections_time_out(folder, monkeypatch):
    monkeypatch.setattr(server, "IDLE_SECONDS", 0.2)
    monkeypatch.setattr(reading, "BODY_SECONDS", 0.2)
    async with local_fleet(folder) as fleet, asyncio.timeout(60):
        for sent, answer in ((b"", b""), (b"GET /hea", b""), (unfinished(9), b"HTTP/1.1 408")):
            reader, writer = await connect(fleet, sent)
            assert await reader.read(12) == answer
            writer.close()


def test_the_limit_on_descriptors_is_raised_and_running_out_is_logged():
    script = f"""
import asyncio, contextlib, os, resource
from {process.__name__} import tune_process, watch_descriptors
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 256))
tune_process()
async def run_out():
    with contextlib.suppress(OSError):
        while True:
            os.dup(0)
    await asyncio.wait([asyncio.create_task(watch_descriptors())], timeout=0.1)
asyncio.run(run_out())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "out of file descriptors (ulimit -n 256)" in result.stderr


def test_a_reply_in_pieces_is_the_json_of_the_whole():
    numbers = list(range(2500))
    lazy = dict(a=array("I", numbers), b=[{"c": iter("xy")}], d=array("I"), e=iter([]))
    pieces = list(json_pieces(lazy))
    assert json.loads("".join(pieces)) == dict(a=numbers, b=[{"c": ["x", "y"]}], d=[], e=[])
    assert max(map(len, pieces)) < 6000


@on_a_loop
async def test_other_sites_pages_are_refused(folder):
    async with local_fleet(folder) as fleet:
        for name, value, flag in (
            ("Origin", "http://page.example", "--allowed-origins"),
            ("Origin", "null", "--allowed-origins"),
            ("Host", "page.example:8000", "--allowed-hosts"),
            ("Host", "127.0.0.1.page.example", "--allowed-hosts"),
        ):
            status, text = await post(fleet, body(), **{name: value, "Content-Type": "text/plain"})
            assert status == 403 and flag in text
            assert (await get(fleet, "status", headers={name: value}))[0] == 403
        for host in ("localhost:8000", "LOCALHOST.", "[::1]:8000", "10.1.2.3"):
            assert (await post(fleet, body(), Host=host))[0] == 200


@pytest.mark.parametrize(
    ("settings", "statuses"),
    [(dict(api_key="k" * 20), [200, 200]), (dict(allowed_hosts="*.svc"), [200, 403])],
)
@on_a_loop
async def test_a_gateway_behind_a_service_takes_its_name(folder, settings, statuses):
    async with local_fleet(folder, **settings) as fleet:
        key = {"Authorization": f"Bearer {'k' * 20}"}
        hosts = "disagg.default.svc:8000", "page.example"
        assert [(await post(fleet, body(), Host=host, **key))[0] for host in hosts] == statuses


@on_a_loop
async def test_a_large_request_does_not_wait_long_to_be_parsed(monkeypatch):
    monkeypatch.setattr(admission, "WAIT_SECONDS", 0.01)
    own, finish = admission.Admission(GatewayConfig()), threading.Event()
    started = threading.Event()
    first = asyncio.create_task(own.parse(MIB, lambda: (started.set(), finish.wait())[1]))
    await until(started.is_set)
    patient = asyncio.create_task(own.parse(MIB, lambda: "parsed"))
    with pytest.raises(CallError, match="queue of large requests"):
        await own.parse(MIB + 1, lambda: pytest.fail("it was refused"))
    finish.set()
    assert (await first, await patient, own.memory.used) == (True, "parsed", 0)


@on_a_loop
async def test_many_choices_and_logprobs_are_refused_before_any_starts(folder, monkeypatch):
    async with local_fleet(folder, max_request_mib=1, request_memory_mib=4) as fleet:
        core = fleet.gateway.core
        status, text = await post(fleet, body(n=40))
        assert status == 200 and len(json.loads(text)["choices"]) == 40
        assert (await post(fleet, body(n=40, max_tokens=1, stop_token_ids=[10**6])))[0] == 400
        monkeypatch.setattr(core, "generate", None)
        for options in (dict(n=70), dict(n=8, max_tokens=200, logprobs=True, top_logprobs=200)):
            status, text = await post(fleet, body(**options))
            assert status == 429 and "--request-memory-mib" in text
        await until(lambda: core.admission.memory.used == 0)


@on_a_loop
async def test_spelled_control_tokens_have_a_limit(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(prompt, "MAX_SPELLED_CONTROL_TOKENS", 2)
    async with local_fleet(with_end_token(checkpoint, tmp_path, "llama")) as fleet:
        for count, expected in ((2, 200), (3, 400)):
            messages = [{"role": "user", "content": "<end>"}] * count
            status, text = await post(fleet, body(messages=messages))
            assert status == expected
        assert "more than 2 of the model's control tokens" in text


@on_a_loop
async def test_grpc_messages_that_never_arrive_make_way_for_others(checkpoint):
    async with (
        local_fleet(checkpoint("llama"), False) as fleet,
        grpc.aio.insecure_channel(fleet.gateway.grpc_address) as channel,
    ):
        calls = [channel.stream_stream("/disagg.v1.Inference/Generate")() for _ in range(2)]
        ended = asyncio.as_completed([call.details() for call in calls], timeout=60)
        assert "arriving slowly" in await next(ended)
        assert len((await fleet.client.generate([1, 2], max_tokens=2)).token_ids) == 2
