"""Full caches, clients that leave or stall, and huge prompts."""

import asyncio
import threading

import grpc
import pytest

from disagg.client import AsyncClient, RequestError
from disagg.gateway.routing import failover
from disagg.v1.inference_pb2 import GenerateRequest, Sampling, Stopping, TokenIds
from disagg.v1.inference_pb2_grpc import InferenceStub
from tests.oracle.tiny_models import prompt
from tests.support.engines import before_forward
from tests.support.fleet import local_fleet, on_a_loop, until
from tests.support.tokenizer import with_tokenizer
from tests.support.wire import Wire


@pytest.fixture
def folder(checkpoint, tmp_path):
    return with_tokenizer(checkpoint("llama"), tmp_path)


@on_a_loop
async def test_a_full_cache_preempts_and_changes_no_output(checkpoint):
    async def outputs(fleet):
        options = dict(max_tokens=40, repetition_penalty=1.2)
        calls = (fleet.client.generate(prompt(9 + 4 * n), seed=n, **options) for n in range(8))
        return [completion.token_ids for completion in await asyncio.gather(*calls)]

    async with local_fleet(checkpoint("glm5_next")) as roomy:
        expected = await outputs(roomy)
    async with local_fleet(checkpoint("glm5_next"), cache_tokens=96, chunk_size=20) as cramped:
        assert await outputs(cramped) == expected
        assert cramped.engine("decode").scheduler.preemptions > 0


@pytest.mark.parametrize(
    "leaving",
    [
        "cancels",
        "passes its deadline",
        "closes",
        pytest.param("is cut off", marks=pytest.mark.faults),
    ],
)
@on_a_loop
async def test_both_sides_are_freed_when_a_client(folder, leaving):
    async with local_fleet(folder, chunk_size=1) as fleet, Wire(fleet.gateway.grpc_address) as wire:
        fleet.slow_down("prefill", 0.1)  # so the prompt alone would outlast the test
        async with AsyncClient(wire.address) as client:
            timeout = 3 if leaving == "passes its deadline" else None
            call = asyncio.create_task(client.generate(prompt(900), timeout=timeout))
            await until(lambda: fleet.engine("prefill").scheduler.admitted)
            assert fleet.engine("decode").scheduler.pages.in_use
            if leaving == "cancels":
                call.cancel()
            elif leaving == "closes":
                await wire.__aexit__()
            elif leaving == "is cut off":
                wire.cut()
            await until(fleet.idle)
            call.cancel()
            await asyncio.gather(call, return_exceptions=True)


@on_a_loop
async def test_a_client_that_stops_reading_holds_nothing_and_loses_nothing(folder, monkeypatch):
    monkeypatch.setattr(failover, "PAUSE_SECONDS", 0.2)
    request = GenerateRequest(
        tokens=TokenIds(ids=[1, 2]),
        sampling=Sampling(seed=3),
        stopping=Stopping(max_tokens=400),
        logprobs=256,
    )
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 4096)]
    async with (
        local_fleet(folder, max_seqs=1) as fleet,
        grpc.aio.insecure_channel(fleet.gateway.grpc_address, small_window) as channel,
    ):
        expected = await fleet.client.generate([1, 2], seed=3, max_tokens=400)
        await until(fleet.idle)
        fleet.hold_after("decode", 399)  # so that it cannot free its slot by finishing
        stalled = InferenceStub(channel).Generate(request)
        responses = [await stalled.read()]
        await until(fleet.idle)
        fleet.hold_after("decode", 400)
        assert len((await fleet.client.generate([3], max_tokens=5)).token_ids) == 5
        while (response := await stalled.read()) is not grpc.aio.EOF:
            responses.append(response)
    assert [token for r in responses for token in r.token_ids] == expected.token_ids
    assert "".join(response.text for response in responses) == expected.text


@on_a_loop
async def test_huge_prompts_queue_apart_and_within_a_bound(folder):
    async with local_fleet(folder) as fleet:
        # Forty fit, with their 64 KiB each, and so does a small one.
        fleet.gateway.core.admission.memory.limit = 41 * (100_100 + (64 << 10)) - 50_000
        tokenizer, release = fleet.gateway.core.model_info.tokenizer, threading.Event()

        def encode(text, *special, real=tokenizer.encode):
            assert len(text) < 100 or release.wait(200)
            return real(text, *special)

        tokenizer.encode = encode
        # More than the threads of any default pool.
        huge = [asyncio.create_task(fleet.client.generate("x" * 100_000)) for _ in range(41)]
        try:
            (refused,), _ = await asyncio.wait(huge, return_when=asyncio.FIRST_COMPLETED)
            assert len((await fleet.client.generate("small", max_tokens=5)).token_ids) == 5
        finally:
            release.set()
        assert refused.exception().code == grpc.StatusCode.RESOURCE_EXHAUSTED
        for call in set(huge) - {refused}:
            with pytest.raises(RequestError, match="prompt has 100000 tokens"):
                await call


@on_a_loop
async def test_prompts_that_arrive_during_a_long_step_count_as_queued(folder):
    async with local_fleet(folder, chunk_size=10) as fleet:
        thread, release = fleet.workers["prefill"].thread, threading.Event()
        before_forward(thread.engine.runner, lambda plan: release.wait(200))
        calls = [asyncio.create_task(fleet.client.generate(prompt(31), max_tokens=2))]
        try:
            await until(lambda: thread.queued_tokens == 20)
            calls.append(asyncio.create_task(fleet.client.generate(prompt(41), max_tokens=2)))
            await until(lambda: thread.queued_tokens == 60)
        finally:
            release.set()
        await asyncio.gather(*calls)
        await until(lambda: thread.queued_tokens == 0)
