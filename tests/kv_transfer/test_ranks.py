"""Workers of several ranks, joined by gloo, and KV transfers between groups of any two sizes."""

import asyncio
import socket
import threading

import pytest

from disagg.kv_transfer import copier
from tests.oracle import tiny_models
from tests.oracle.tiny_models import assert_completion_matches, prompt
from tests.support.engines import keep_device_busy
from tests.support.fleet import GREEDY, local_fleet, on_a_loop, until
from tests.support.kv_transfer import assert_next_request_waits

PROMPT = prompt(71)


def sizes(prefill, decode):
    return dict(prefill_tensor_parallel=prefill, decode_tensor_parallel=decode)


async def check(fleet, tokens=PROMPT, **options):
    completion = await fleet.client.generate(tokens, **GREEDY | options)
    assert_completion_matches(tiny_models.load(fleet.folder), tokens, completion)
    return completion


@pytest.mark.parametrize(("prefill", "decode"), [(2, 2), (1, 2), (2, 1)])
@pytest.mark.parametrize(
    ("family", "transport"),
    [("glm5_next", "grpc"), ("llama", "auto"), ("deepseek_v32", "auto"), ("llama", "nixl")],
)
@on_a_loop
async def test_each_byte_crosses_once_and_the_output_is_transformers(
    checkpoint, family, transport, prefill, decode
):
    settings = sizes(prefill, decode) | dict(chunk_size=19, kv_transport=transport)
    async with local_fleet(checkpoint(family), **settings) as fleet:
        prompts = PROMPT, prompt(1), prompt(32, seed=1)
        done = await asyncio.gather(*(check(fleet, tokens) for tokens in prompts))
        assert [completion.usage.transferred_tokens for completion in done] == [71, 1, 32]
        whole = fleet.engine("decode").runner.model.cache_layout(16, whole=True)
        moved = fleet.moved(transport.replace("auto", "shm"))
        assert moved == (5 + 1 + 2) * whole.page_bytes + 3 * whole.slot_bytes


@on_a_loop
async def test_every_rank_moves_its_share_at_once(checkpoint):
    """Each of the sender's ranks answers its first read only when the other has one too."""
    together = threading.Barrier(2)

    def waiting(first):
        def tamper(frames):
            if first.acquire(False):
                together.wait(20)
            return frames

        return tamper

    async with local_fleet(checkpoint("llama"), tensor_parallel=2, kv_transport="grpc") as fleet:
        for rank in range(2):
            fleet.intercept_frames(waiting(threading.Lock()), rank)
        assert (await check(fleet)).usage.transferred_tokens == 71
        assert not together.broken


@on_a_loop
async def test_every_rank_keeps_the_prefixes(checkpoint):
    async with local_fleet(checkpoint("glm5_next"), tensor_parallel=2) as fleet:
        reply = (await check(fleet, max_tokens=30)).token_ids
        again = (await check(fleet)).usage
        follow_up = (await check(fleet, PROMPT + reply + prompt(5))).usage
        assert (again.cached_tokens, again.transferred_tokens) == (64, 7)
        assert (follow_up.cached_tokens, follow_up.transferred_tokens) == (96, 0)


@on_a_loop
async def test_the_other_ranks_go_on_from_the_token_that_rank_0_drew(checkpoint):
    outputs = []
    for ranks in (1, 2):
        async with local_fleet(checkpoint("kimi_linear"), decode_tensor_parallel=ranks) as fleet:
            keep_device_busy(fleet.engine("decode"))
            done = await fleet.client.generate(PROMPT, max_tokens=12, temperature=1.0, seed=7)
            outputs.append(done.token_ids)
    assert outputs[0] == outputs[1] and len(set(outputs[0])) > 6


@on_a_loop
async def test_damage_on_one_rank_fails_the_kv_transfer_on_all(checkpoint):
    once = threading.Lock()
    async with local_fleet(
        checkpoint("glm5_next"), tensor_parallel=2, kv_transport="grpc"
    ) as fleet:
        fleet.intercept_frames(lambda frames: frames[1:] if once.acquire(False) else frames, rank=1)
        assert (await check(fleet)).usage.transferred_tokens == 71
        assert fleet.failures("corrupt") == 1


@on_a_loop
async def test_pages_are_not_freed_under_another_ranks_copy(checkpoint, monkeypatch):
    copying, finish = threading.Event(), threading.Event()

    def slow_scatter(self, *arguments, scatter=copier.Copier.scatter):
        if self is fleet.ranks["decode"][0].rank.senders.copier:
            copying.set()
            finish.wait(20)
        scatter(self, *arguments)

    monkeypatch.setattr(copier.Copier, "scatter", slow_scatter)
    tiny = dict(cache_tokens=80, max_seqs=1, tensor_parallel=2)
    async with local_fleet(checkpoint("glm5_next"), decode=tiny) as fleet:
        await assert_next_request_waits(fleet, check, copying, finish)


@on_a_loop
async def test_a_copy_between_siblings_stalls_no_stream_and_keeps_its_pages(
    checkpoint, monkeypatch
):
    copying, finish = threading.Event(), threading.Event()

    def slow_scatter(self, *arguments, scatter=copier.Copier.scatter):
        # The prefill worker is read by gRPC, so only a sibling's memory is mapped.
        if threading.current_thread().name.startswith("mapped"):
            copying.set()
            finish.wait(20)
        scatter(self, *arguments)

    decode = dict(max_seqs=2, tensor_parallel=2)
    async with local_fleet(checkpoint("deepseek_v3"), decode=decode, kv_transport="grpc") as fleet:
        fleet.slow_down("decode")
        stream = fleet.client.stream(prompt(9), temperature=0, max_tokens=900)
        for _ in range(3):
            await anext(stream)
        scheduler = fleet.engine("decode").scheduler
        (running,) = scheduler.admitted

        monkeypatch.setattr(copier.Copier, "scatter", slow_scatter)
        cancelled = asyncio.create_task(fleet.client.generate(prompt(70, seed=1), **GREEDY))
        await until(copying.is_set)
        cancelled.cancel()
        following, length = asyncio.create_task(check(fleet)), running.output_length
        await until(lambda: scheduler.waiting and running.output_length > length + 10)
        assert [request.prompt_length for request in scheduler.admitted] == [9, 70]
        finish.set()
        await following
        await stream.aclose()


@pytest.mark.skipif(len(socket.if_nameindex()) > 1, reason="it asks DNS, so it needs no network")
@on_a_loop
async def test_ranks_meet_over_tcp_as_on_several_nodes(checkpoint, monkeypatch):
    monkeypatch.setattr("tests.support.fleet.HOST", "127.0.0.2")
    async with local_fleet(checkpoint("llama"), tensor_parallel=2) as fleet:
        assert (await check(fleet)).usage.transferred_tokens == 71
