"""Tensor, data, expert and pipeline parallelism give transformers' output, against each other."""

import asyncio
import functools
import threading

import pytest

from disagg.common.layout import Layout
from disagg.models.layers import mlp, token_split
from tests.oracle import kimi_k3, tiny_models
from tests.oracle.tiny_models import assert_completion_matches, prompt
from tests.support.engines import before_forward
from tests.support.fleet import GREEDY, local_fleet, on_a_loop

T2, T4, P2, P3 = Layout(2), Layout(4), Layout(pipeline=2), Layout(pipeline=3)
D2, D2E = Layout(data=2), Layout(data=2, expert=True)
D2T2, D2T2E, T2E = Layout(2, 2), Layout(2, 2, expert=True), Layout(2, expert=True)
T2P2, D2P2 = Layout(2, pipeline=2), Layout(data=2, pipeline=2)
# In each family, every layout of these prefills once and decodes once.
PAIRS = [(T2, D2), (D2, P2), (P2, D2E), (D2E, D2T2), (D2T2, T2)]
QUICK = [("glm5_next", P2, D2E), ("deepseek_v32", D2T2, T2), ("llama", D2, P2)]
CASES = [(family, *pair) for family in tiny_models.FAMILIES for pair in PAIRS]
CASES += [("llama", T2, T4), ("qwen3", T4, P3), ("glm_moe_dsa", T2P2, D2T2E)]
CASES += [("kimi_linear", D2P2, T2P2), ("glm5_next", T2E, D2P2)]

oracle = functools.cache(tiny_models.load)


def cases(every, quick):
    slow = pytest.mark.slow
    return [
        pytest.param(*case, marks=() if case in quick else slow, id=" ".join(map(str, case)))
        for case in every
    ]


def layouts(prefill, decode):
    return {
        f"{role}_{kind}_parallel": size
        for role, layout in (("prefill", prefill), ("decode", decode))
        for kind, size in layout._asdict().items()
    }


@pytest.fixture(autouse=True)
def short_prompts_count_as_long(monkeypatch):
    monkeypatch.setattr(token_split, "LEAST_TOKENS", 10)
    monkeypatch.setattr(mlp, "SLAB_TOKENS", 30)


async def check(fleet, tokens, model=None, **options):
    completion = await fleet.client.generate(tokens, **GREEDY | options)
    assert_completion_matches(model or oracle(fleet.folder), tokens, completion)
    return completion


@pytest.mark.parametrize(("family", "prefill", "decode"), cases(CASES, QUICK))
@on_a_loop
async def test_the_output_is_transformers(checkpoint, family, prefill, decode):
    settings = layouts(prefill, decode) | dict(chunk_size=19, cache_tokens=112)
    async with local_fleet(checkpoint(family), **settings) as fleet:
        first = await check(fleet, prompt(71))  # any other group is idle
        whole = fleet.engine("decode").runner.cache.layout.whole
        assert first.usage.transferred_tokens == 71
        assert fleet.moved("grpc") + fleet.moved("shm") == 5 * whole.page_bytes + whole.slot_bytes

        follow_up = await check(fleet, prompt(71) + first.token_ids + prompt(3))
        assert follow_up.usage.cached_tokens == 64

        # Uneven groups, which run out of pages.
        prompts = [prompt(length, seed=length) for length in (46, 47, 45, 1, 44)]
        await asyncio.gather(*(check(fleet, tokens, max_tokens=22) for tokens in prompts))
        groups = fleet.groups("decode")
        assert len(groups) == decode.data and any(e.scheduler.preemptions for e in groups)
        assert all(engine.scheduler.pages.kept for engine in groups)


@pytest.mark.slow
@pytest.mark.parametrize(("prefill", "decode"), [(P2, D2E), (D2T2, P2)], ids=str)
@on_a_loop
async def test_kimi_k3(tmp_path, prefill, decode):
    folder = kimi_k3.make(tmp_path)
    async with local_fleet(folder, chunk_size=19, **layouts(prefill, decode)) as fleet:
        model = kimi_k3.load(folder)
        await asyncio.gather(*(check(fleet, prompt(n, seed=n), model) for n in (50, 3, 21)))


@on_a_loop
async def test_the_first_stage_runs_a_chunk_while_the_last_runs_the_one_before(checkpoint):
    async with local_fleet(checkpoint("llama"), dict(pipeline_parallel=2), chunk_size=19) as fleet:
        ranks = *fleet.ranks["prefill"], fleet.workers["prefill"]
        first, last = (rank.rank.engine.runner for rank in ranks)
        begun, overlapped, block = threading.Semaphore(0), [], last.model.blocks[0]
        before_forward(first, lambda plan: plan[0].cached and begun.release())

        def held(residual, step, wanted):
            if step.batch.prefill.cached[0] < 3 * 19:  # every chunk but the last
                overlapped.append(begun.acquire(timeout=20))
            block(residual, step, wanted)

        last.model.blocks[0] = held
        await check(fleet, prompt(71))
        assert overlapped == [True] * 3


DRAFTING = ["glm5_next", "glm_moe_dsa", "deepseek_v32", "deepseek_v3"]
DRAFT_CASES = [(DRAFTING[n % 4], *pair) for n, pair in enumerate([*PAIRS, (T2P2, D2P2)])]
DRAFT_CASES += [("glm5_next", P2, D2T2E), ("glm5_next", D2E, T2P2)]


@pytest.mark.parametrize(("family", "prefill", "decode"), cases(DRAFT_CASES, DRAFT_CASES[:1]))
@on_a_loop
async def test_with_draft_tokens(drafting, family, prefill, decode):
    folder = drafting(family)
    settings = layouts(prefill, decode) | dict(chunk_size=19, speculative_tokens=2)
    async with local_fleet(folder, **settings) as fleet:
        model, prompts = oracle(folder / "plain"), (prompt(40), prompt(5), prompt(33, seed=2))
        first = await check(fleet, prompts[0], model, max_tokens=20)
        later = prompts[0] + first.token_ids + prompt(12, seed=3)  # prefilled by the decode worker
        await asyncio.gather(*(check(fleet, p, model, max_tokens=12) for p in (*prompts, later)))
        value = fleet.engine("decode").metrics.registry.get_sample_value
        assert value("disagg_acceptance_length_sum") > value("disagg_acceptance_length_count")
