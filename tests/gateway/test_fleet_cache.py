"""One prefix cache for the fleet: routing by what workers report, peers, drains and refusals."""

import asyncio
import threading
from functools import partial

import grpc
import pytest

from disagg.client import RequestError
from disagg.common.page_hashes import extend_hashes, page_ids
from disagg.gateway.routing import prefix_router, prefix_view
from disagg.v1.controller_pb2 import WORKER_STATE_DRAINING
from disagg.worker import prefixes
from tests.oracle import tiny_models
from tests.oracle.tiny_models import FAMILIES, assert_completion_matches, prompt
from tests.support.engines import before_forward
from tests.support.fleet import local_fleet, on_a_loop, until

PROMPT, OTHER = prompt(71), prompt(100, seed=1)
GREEDY = dict(temperature=0, max_tokens=3, logprobs=1)


@pytest.fixture(autouse=True)
def no_guesses(monkeypatch):
    """So that gateways route only by what the workers report."""
    monkeypatch.setattr(prefix_view.PrefixView, "guess", lambda view, ids: None)


def held(fleet, name, tokens=PROMPT, gateway=None):
    """The tokens that a gateway believes a worker could go on from."""
    endpoint, registry = fleet.members[name].endpoint, (gateway or fleet.gateway).core.fleet
    ids = page_ids(extend_hashes([], tokens, 16, "", endpoint.hash_ahead))
    return 16 * registry.cached(ids)[endpoint.address].usable


def hits(fleet, name, tier):
    return fleet.count(name, "prefix_hit_tokens_total", tier=tier)


async def ask(fleet, tokens=PROMPT, avoid=(), client=None):
    """Gives the reply's tokens and log-probabilities, and the cached tokens."""
    load = fleet.gateway.core.fleet.router.load
    load.update(dict.fromkeys(avoid, 1000))
    done = await (client or fleet.client).generate(tokens, **GREEDY)
    load.subtract(dict.fromkeys(avoid, 1000))
    await until(fleet.idle)
    return (done.token_ids, [each.logprob for each in done.logprobs]), done.usage.cached_tokens


def same(ours, theirs):
    return ours[0] == theirs[0] and ours[1] == pytest.approx(theirs[1], abs=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("glm5_next", dict(kv_cache_dtype="fp8", speculative_tokens=2, kv_transport="grpc")),
        ("deepseek_v32", dict(host_cache_gib=1)),
    ],
    ids=str,
)
@on_a_loop
async def test_a_worker_pulls_a_prefix_that_its_peer_has_on_the_host(
    checkpoint, drafting, family, settings
):
    folder = (drafting if "speculative_tokens" in settings else checkpoint)(family)
    async with local_fleet(folder, prefill=False, cache_tokens=112, **settings) as fleet:
        await ask(fleet)
        warm, _ = await ask(fleet)
        await ask(fleet, OTHER)
        await fleet.start("decode-2")
        await until(lambda: held(fleet, "decode") == 64)
        pulled, cached = await ask(fleet, avoid=["decode"])
        assert same(pulled, warm) and cached == hits(fleet, "decode-2", "peer") == 64
        assert fleet.count("decode", "prefix_copied_bytes_total", tier="host", direction="load")


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("glm5_next", dict(tensor_parallel=2), dict(pipeline_parallel=2)),
        ("kimi_linear", dict(pipeline_parallel=2), dict(tensor_parallel=2)),
    ],
    ids=str,
)
@on_a_loop
async def test_every_rank_has_its_part_in_each_tier(checkpoint, tmp_path, family, first, second):
    first = first | dict(prefix_cache_dir=str(tmp_path))
    settings = dict(cache_tokens=112, state_checkpoints=1, chunk_size=40)
    async with local_fleet(checkpoint(family), False, first, **settings) as fleet:
        cold, _ = await ask(fleet)
        await ask(fleet, OTHER)
        assert same((await ask(fleet))[0], cold) and hits(fleet, "decode", "host") == 64

        await fleet.workers["decode"].drain(20)
        await fleet.kill("decode")
        await fleet.start("decode", **first)
        assert same((await ask(fleet))[0], cold) and hits(fleet, "decode", "disk") == 64

        await fleet.start("decode-2", **second)
        await until(lambda: held(fleet, "decode", OTHER) == held(fleet, "decode") + 32 == 96)
        assert same((await ask(fleet, avoid=["decode"]))[0], cold)
        assert hits(fleet, "decode-2", "peer") == 64

        # An entry that one rank has lost is a miss for all.
        for file in max(tmp_path.iterdir()).iterdir():
            file.unlink()
        assert (await ask(fleet, OTHER, avoid=["decode-2"]))[1] == 0


@on_a_loop
async def test_a_prefill_worker_pulls_from_a_decode_worker_with_a_host_cache(checkpoint):
    folder, longer = checkpoint("deepseek_v32"), PROMPT + prompt(60, seed=2)
    async with local_fleet(folder, prefill=False, host_cache_gib=1, chunk_size=32) as fleet:
        await ask(fleet)
        await fleet.start("prefill")
        await until(lambda: held(fleet, "decode") == 64)
        done = await fleet.client.generate(longer, **GREEDY | dict(logprobs=5))
        assert_completion_matches(tiny_models.load(folder), longer, done)
        assert done.usage.cached_tokens == hits(fleet, "prefill", "peer") == 64


@on_a_loop
async def test_a_new_gateway_routes_by_what_is_stored_and_evicted(checkpoint):
    settings = dict(cache_tokens=112, prefix_cache_host_gib=0)
    async with local_fleet(checkpoint("llama"), prefill=False, **settings) as fleet:
        await fleet.start("decode-2")
        await ask(fleet, avoid=["decode"])
        gateway, client = await fleet.add_gateway()
        await until(lambda: held(fleet, "decode-2", gateway=gateway) == 64)
        for _ in range(2):
            await ask(fleet, client=client)
        assert hits(fleet, "decode-2", "device") == 128
        await ask(fleet, OTHER, avoid=["decode"])
        await until(lambda: held(fleet, "decode-2", gateway=gateway) == 0)


@on_a_loop
async def test_a_gateway_knows_a_sample_of_a_large_cache(checkpoint, monkeypatch):
    monkeypatch.setattr(prefix_router, "MAX_PAGES", 10)
    async with local_fleet(checkpoint("llama"), prefill=False) as fleet:
        await ask(fleet, tokens := prompt(16 * 32 + 1))
        await until(lambda: held(fleet, "decode", tokens) > 16 * 16)
        (view,) = fleet.gateway.core.fleet.router._views.values()
        assert len(view._pages) < 16 and held(fleet, "decode", OTHER) == 0


@on_a_loop
async def test_a_peer_that_is_gone_costs_only_the_prefix(checkpoint, monkeypatch):
    async with local_fleet(checkpoint("llama"), prefill=False) as fleet:
        cold, _ = await ask(fleet)
        await fleet.start("decode-2")
        await until(lambda: held(fleet, "decode") == 64)
        monkeypatch.setattr(prefix_view.PrefixView, "apply", lambda view, changes: None)
        await fleet.kill("decode")
        reply, cached = await ask(fleet, avoid=["decode"])
        assert same(reply, cold) and cached == 0
        assert fleet.count("decode-2", "kv_transfer_failures_total", reason="unreachable") == 1


@on_a_loop
async def test_a_peer_whose_step_hangs_is_not_waited_for(checkpoint, monkeypatch):
    monkeypatch.setattr(prefixes, "LEND_SECONDS", 0.05)
    async with local_fleet(checkpoint("llama"), prefill=False) as fleet:
        await ask(fleet)
        await fleet.start("decode-2")
        await until(lambda: held(fleet, "decode") == 64)
        fleet.workers["decode"].thread.call(partial((release := threading.Event()).wait, 60))
        try:
            assert (await ask(fleet, avoid=["decode"]))[1] == 0
        finally:
            release.set()


@on_a_loop
async def test_a_draining_worker_passes_its_conversations_on(checkpoint, device):
    async with local_fleet(checkpoint("glm5_next"), prefill=False, device=device.type) as fleet:
        cold = [(await ask(fleet, tokens))[0] for tokens in (PROMPT, OTHER)]
        await fleet.start("decode-2")
        fleet.members["decode"].state = WORKER_STATE_DRAINING
        fleet.announce()
        await fleet.workers["decode"].drain(60, [fleet.members["decode-2"].endpoint.address])
        await fleet.kill("decode")
        for tokens, expected, length in zip((PROMPT, OTHER), cold, (64, 96), strict=True):
            reply, cached = await ask(fleet, tokens)
            assert same(reply, expected) and cached == length


@on_a_loop
async def test_no_request_is_refused_while_a_worker_has_room(checkpoint):
    """Another gateway's requests fill the worker that has the prefix."""
    async with local_fleet(checkpoint("llama"), prefill=False, max_seqs=1, max_queue=0) as fleet:
        await ask(fleet)
        await fleet.start("decode-2")
        (gateway, client), release = await fleet.add_gateway(), threading.Event()
        await until(lambda: held(fleet, "decode") == held(fleet, "decode", gateway=gateway) == 64)
        calls = []
        try:
            for name, sender in (("decode", client), ("decode-2", fleet.client)):
                before_forward(fleet.engine(name).runner, lambda plan: release.wait(60))
                calls.append(asyncio.create_task(sender.generate(PROMPT[:40], **GREEDY)))
                await until(lambda name=name: fleet.workers[name].thread.open_requests)
            with pytest.raises(RequestError, match="queue is full") as refusal:
                await fleet.client.generate(PROMPT[:40], **GREEDY)
        finally:
            release.set()
        assert refusal.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert len({tuple(done.token_ids) for done in await asyncio.gather(*calls)}) == 1


@on_a_loop
async def test_equal_prompts_are_transferred_and_stored_once(checkpoint):
    async with local_fleet(checkpoint("deepseek_v32")) as fleet:
        scheduler, tokens, in_use = fleet.engine("decode").scheduler, prompt(128), []
        before_forward(
            fleet.engine("decode").runner, lambda _: in_use.append(scheduler.pages.in_use)
        )
        replies = await asyncio.gather(*(fleet.client.generate(tokens, **GREEDY) for _ in range(8)))
        assert sorted(r.usage.transferred_tokens for r in replies) == [0] * 7 + [128]
        assert len({tuple(r.token_ids) for r in replies}) == 1 and max(in_use) <= 7 + 8 * 2


@on_a_loop
async def test_a_reply_of_one_token_moves_nothing_and_needs_no_decode_slot(checkpoint):
    folder, one = checkpoint("glm5_next"), dict(temperature=0, max_tokens=1, logprobs=5)
    async with local_fleet(folder, decode=dict(max_seqs=1)) as fleet:
        fleet.hold_after("decode", 2)
        long = asyncio.create_task(fleet.client.generate(prompt(9), max_tokens=50))
        await until(lambda: fleet.moved("shm"))
        moved, done = fleet.moved("shm"), await fleet.client.generate(PROMPT, **one)
        assert_completion_matches(oracle := tiny_models.load(folder), PROMPT, done)
        assert fleet.moved("shm") == moved and not long.done()
        long.cancel()
        await fleet.kill("prefill")  # it then runs on the decode worker
        assert_completion_matches(oracle, OTHER, await fleet.client.generate(OTHER, **one))
