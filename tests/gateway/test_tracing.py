"""OpenTelemetry traces, as a collector on loopback receives them."""

import asyncio
import contextlib
import os
import subprocess
import sys
from itertools import pairwise

import aiohttp
import grpc
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import (
    add_TraceServiceServicer_to_server,
)

from disagg.common.errors import ConfigError
from disagg.common.metrics import STAGES
from disagg.gateway import tracing
from disagg.gateway.completion import Completion
from disagg.v1.inference_pb2 import GenerateRequest
from disagg.v1.inference_pb2_grpc import InferenceStub
from tests.support.fleet import get, local_fleet, on_a_loop, until
from tests.support.tokenizer import with_tokenizer

PARENT, SECRET = "b7ad6b7169203331", "a private prompt of more than two pages of tokens"


def traceparent(trace, sampled=True):
    return {"traceparent": f"00-{trace:032x}-{PARENT}-{sampled:02x}"}


def attributes(owner):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in owner.attributes}


@pytest.fixture(autouse=True)
def fresh_provider(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    tracing.provider.cache_clear()
    yield
    tracing.provider.cache_clear()


@pytest.fixture
def folder(checkpoint, tmp_path):
    return with_tokenizer(checkpoint("llama"), tmp_path)


class Collector:
    def __init__(self):
        self.received = otlp.ExportTraceServiceRequest()

    async def Export(self, request, context):
        self.received.MergeFrom(request)
        return otlp.ExportTraceServiceResponse()

    async def post(self, request):
        self.received.MergeFromString(await request.read())
        return web.Response()

    def spans(self, trace=None):
        scopes = (scope for each in self.received.resource_spans for scope in each.scope_spans)
        every = (span for scope in scopes for span in scope.spans)
        return [span for span in every if trace in (None, int.from_bytes(span.trace_id))]

    async def trace(self, trace):
        """Its spans by name, once the outermost has come."""
        await until(lambda: any(s.parent_span_id.hex() == PARENT for s in self.spans(trace)))
        return {span.name: span for span in self.spans(trace)}


@contextlib.asynccontextmanager
async def collecting(monkeypatch, protocol="http/protobuf"):
    collector, server, app = Collector(), grpc.aio.server(), web.Application()
    add_TraceServiceServicer_to_server(collector, server)
    app.router.add_post("/v1/traces", collector.post)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    ports = {
        "grpc": server.add_insecure_port("127.0.0.1:0"),
        "http/protobuf": runner.addresses[0][1],
    }
    await server.start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{ports[protocol]}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    try:
        yield collector
    finally:
        await asyncio.to_thread(tracing.provider().shutdown)
        await runner.cleanup()
        await server.stop(None)


def assert_has_every_stage(spans, outermost):
    generate, stages = spans["generate"], [spans[stage] for stage in STAGES]
    assert set(spans) == {outermost, "generate", *STAGES}
    assert spans[outermost].parent_span_id.hex() == PARENT
    assert generate.parent_span_id == spans[outermost].span_id
    assert {stage.parent_span_id for stage in stages} == {generate.span_id}
    assert all(a.end_time_unix_nano == b.start_time_unix_nano for a, b in pairwise(stages))
    assert generate.start_time_unix_nano <= stages[0].start_time_unix_nano
    assert stages[-1].end_time_unix_nano <= generate.end_time_unix_nano


@on_a_loop
async def test_an_http_request_continues_its_trace_and_shows_no_text(folder, monkeypatch):
    async with (
        collecting(monkeypatch) as collector,
        local_fleet(folder) as fleet,
        aiohttp.ClientSession(fleet.gateway.http_url) as session,
    ):

        async def post(headers, route="/v1/completions", **body):
            body = dict(prompt=SECRET, max_tokens=4, ignore_eos=True) | body
            async with session.post(route, json=body, headers=headers) as response:
                await response.read()
                return response.status

        assert await post(traceparent(1) | {"X-Request-Id": "mine"}, stream=True) == 200
        assert_has_every_stage(spans := await collector.trace(1), "POST /v1/completions")
        assert attributes(spans["POST /v1/completions"])["http.response.status_code"] == 200
        told = attributes(spans["generate"])
        assert told["gen_ai.usage.input_tokens"] == told["disagg.transferred_tokens"] == len(SECRET)
        assert (told["disagg.request_id"], told["gen_ai.usage.output_tokens"]) == ("mine", 4)

        await get(fleet, "metrics", headers=traceparent(2))
        assert await post(traceparent(2, sampled=False)) == 200
        assert await post({"traceparent": "nonsense"}, n=2) == 200
        schema = dict(type="json_schema", json_schema={"schema": {"type": SECRET}})
        assert await post(traceparent(3), response_format=schema) == 400
        assert (
            attributes((await collector.trace(3))["generate"])["error.type"] == "INVALID_ARGUMENT"
        )
        assert not collector.spans(2)
        (root,) = (span for span in collector.spans() if not span.parent_span_id)
        assert [s.name for s in collector.spans() if s.parent_span_id == root.span_id] == [
            "generate"
        ] * 2
    assert b"private" not in collector.received.SerializeToString()
    assert attributes(collector.received.resource_spans[0].resource)["service.name"] == "disagg"


@on_a_loop
async def test_a_grpc_call_is_traced_through_a_failover_and_a_cancellation(folder, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "ours")
    async with (
        collecting(monkeypatch, "grpc") as collector,
        local_fleet(folder) as fleet,
        grpc.aio.insecure_channel(fleet.gateway.grpc_address) as channel,
    ):

        def generate(trace):
            request = GenerateRequest(text=SECRET, stopping=dict(max_tokens=8, ignore_eos=True))
            return InferenceStub(channel).Generate(request, metadata=[*traceparent(trace).items()])

        finish = [response async for response in generate(1)][-1].finish
        assert_has_every_stage(spans := await collector.trace(1), "disagg.v1.Inference/Generate")
        for stage in ("tokenize", "queue", "prefill", "transfer"):
            nanoseconds = spans[stage].end_time_unix_nano - spans[stage].start_time_unix_nano
            assert nanoseconds == int(1e9 * finish.stage_seconds[stage])

        fleet.hold_after("decode", 3)
        await (call := generate(2)).read()
        call.cancel()
        spans = await collector.trace(2)
        assert attributes(spans["generate"])["disagg.cancelled"] and "decode" in spans

        await (call := generate(3)).read()
        await fleet.start("decode-2")
        await fleet.kill("decode")
        while await call.read() is not grpc.aio.EOF:
            pass
        events = (await collector.trace(3))["generate"].events
        assert [event.name for event in events] == ["routed", "worker lost", "routed"]
        assert [attributes(e)["disagg.decode_worker"] for e in events[::2]] == [
            "decode",
            "decode-2",
        ]
    assert attributes(collector.received.resource_spans[0].resource)["service.name"] == "ours"


@on_a_loop
async def test_decode_has_a_span_even_if_the_transfer_leaves_it_no_time(folder, monkeypatch):
    def accept(completion, event, own=Completion.accept):
        event.transfer_seconds += 100
        return own(completion, event)

    monkeypatch.setattr(Completion, "accept", accept)
    async with (
        collecting(monkeypatch) as collector,
        local_fleet(folder) as fleet,
        grpc.aio.insecure_channel(fleet.gateway.grpc_address) as channel,
    ):
        request = GenerateRequest(text=SECRET, stopping=dict(max_tokens=3, ignore_eos=True))
        call = InferenceStub(channel).Generate(request, metadata=[*traceparent(1).items()])
        assert [response async for response in call][-1].finish.stage_seconds["decode"] == 0
        assert_has_every_stage(await collector.trace(1), "disagg.v1.Inference/Generate")


@pytest.mark.parametrize(
    "variable", [("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none")]
)
def test_tracing_can_be_turned_off_beside_an_endpoint(monkeypatch, variable):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv(*variable)
    assert tracing.provider() is None


@pytest.mark.parametrize("name", ["OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"])
def test_an_unknown_exporter_or_protocol_is_an_error(monkeypatch, name):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv(name, "pigeon")
    with pytest.raises(ConfigError, match="is pigeon; it must be"):
        tracing.provider()


def test_without_the_extra_a_gateway_only_warns(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    monkeypatch.setattr(tracing.log, "warning", (warnings := []).append)
    assert tracing.provider() is None and "disagg[otel]" in warnings[0]


def test_nothing_is_imported_while_tracing_is_off():
    program = """
import sys
from disagg.gateway import server, tracing
with tracing.server_span("", {}, {}), tracing.generate_span(None):
    tracing.add_event("")
assert "opentelemetry" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
