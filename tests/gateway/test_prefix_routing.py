"""Prefix caching across workers, and prefix-aware routing."""

import pytest

from tests.oracle import tiny_models
from tests.oracle.tiny_models import assert_completion_matches, prompt
from tests.support.fleet import GREEDY, get, local_fleet, on_a_loop, until
from tests.support.kv_transfer import PROMPT


@pytest.fixture
def folder(checkpoint):
    return checkpoint("glm5_next")


@pytest.fixture
def ask(folder):
    """Gives the cached and the transferred tokens, once the reply has matched transformers'."""
    oracle = tiny_models.load(folder)

    async def ask(fleet, tokens, **options):
        done = await fleet.client.generate(tokens, **GREEDY | options)
        assert_completion_matches(oracle, tokens, done)
        fleet.reply = done.token_ids
        await until(fleet.idle)
        return done.usage.cached_tokens, done.usage.transferred_tokens

    return ask


@pytest.mark.parametrize("transport", ["grpc", "auto"])
@on_a_loop
async def test_only_the_pages_that_the_decode_worker_lacks_are_sent(folder, ask, transport):
    async with local_fleet(folder, kv_transport=transport) as fleet:
        assert [await ask(fleet, PROMPT), await ask(fleet, PROMPT)] == [(0, 71), (64, 7)]
        layout = fleet.engine("decode").runner.cache.layout
        moved = fleet.moved("grpc") + fleet.moved("shm")
        assert moved == (5 + 1) * layout.page_bytes + 2 * layout.slot_bytes
        assert await ask(fleet, PROMPT, cache_salt="another tenant") == (0, 71)
        metrics = (await get(fleet, "metrics"))[1]
        assert 'disagg_prompt_tokens_total{source="cached"} 64.0' in metrics
        assert 'disagg_prompt_tokens_total{source="transferred"} 149.0' in metrics


@pytest.mark.parametrize(
    ("below", "first", "follow_up"),
    [
        ("auto", (0, 71), (96, 0)),
        (0, (0, 71), (64, 25)),
        (26, (0, 71), (96, 0)),
        (25, (0, 71), (64, 25)),
        (72, (0, 0), (96, 0)),
    ],
)
@on_a_loop
async def test_a_follow_up_turn_runs_where_the_reply_is(folder, ask, below, first, follow_up):
    async with local_fleet(folder, local_prefill_below=below) as fleet:
        assert await ask(fleet, PROMPT, max_tokens=30) == first
        assert await ask(fleet, PROMPT + fleet.reply + prompt(20, seed=1)) == follow_up


@on_a_loop
async def test_a_long_addition_goes_to_the_prefill_worker(folder, ask):
    async with local_fleet(folder, chunk_size=32) as fleet:
        await ask(fleet, PROMPT, max_tokens=30)
        assert await ask(fleet, PROMPT + fleet.reply + prompt(60, seed=1)) == (64, 161 - 96)


@on_a_loop
async def test_a_failed_kv_transfer_does_not_write_to_shared_pages(folder, ask):
    async with local_fleet(folder) as fleet:
        await ask(fleet, PROMPT)
        await fleet.kill("prefill")
        # It had the pages but no state, so it starts over; now it has both.
        assert [await ask(fleet, PROMPT), await ask(fleet, PROMPT)] == [(0, 0), (64, 0)]


@on_a_loop
async def test_requests_go_where_their_prefix_is_unless_it_is_busy(folder, ask):
    async with local_fleet(folder) as fleet:
        await fleet.start("prefill-2"), await fleet.start("decode-2")
        other = prompt(50, seed=1)
        assert [await ask(fleet, PROMPT), await ask(fleet, other)] == [(0, 71), (0, 50)]
        for tokens, usage in [(other, (48, 2)), (other, (48, 2)), (PROMPT, (64, 7))] * 2:
            assert await ask(fleet, tokens) == usage
        fleet.gateway.core.fleet.router.load.update(prefill=65, decode=1)
        assert await ask(fleet, PROMPT) == (64, 0)  # pulled from the busy prefill worker
        assert fleet.count("decode-2", "prefix_hit_tokens_total", tier="peer") == 64
