import copy

import pytest
import torch

from disagg.common.errors import ConfigError
from disagg.common.settings import EngineConfig
from disagg.engine.request import Admitted, Failed, Route, SamplingParams
from disagg.engine.startup.profiling import CPU_CACHE_BYTES
from disagg.engine.startup.sizing import size_cache
from tests.oracle.tiny_models import prompt
from tests.support.engines import (
    after_read,
    before_forward,
    ids,
    keep_device_busy,
    make_engine,
    request,
    run,
    set_overlap,
)
from tests.support.tensors import same_bits

RANDOM = SamplingParams(temperature=0.9, seed=3, repetition_penalty=1.3, frequency_penalty=0.5)


def test_preempted_requests_end_as_they_would_have(checkpoint):
    def outputs(engine):
        requests = [request(prompt(n), 30, sampling=RANDOM) for n in (20, 9, 30)]
        return [ids(tokens) for tokens in run(engine, requests)]

    cramped = make_engine(checkpoint("glm5_next"), cache_tokens=80)
    assert outputs(cramped) == outputs(make_engine(checkpoint("glm5_next")))
    assert cramped.metrics.registry.get_sample_value("disagg_preemptions_total") > 0


@pytest.mark.parametrize("cache_tokens", [80, 2048], ids=["cramped", "roomy"])
def test_launching_before_reading_changes_no_output(checkpoint, device, cache_tokens):
    def outputs(overlap, stops):
        engine = make_engine(checkpoint("glm5_next"), cache_tokens=cache_tokens, device=device.type)
        set_overlap(engine, overlap)
        requests = [
            request(prompt(length), most, sampling=RANDOM, stop_tokens=stops)
            for length, most in ((20, 30), (9, 1), (30, 30), (15, 2), (3, 25))
        ]
        return [ids(tokens) for tokens in run(engine, requests, stagger=2)]

    stops = frozenset([outputs(False, frozenset())[0][17]])
    expected = outputs(False, stops)
    assert len(expected[0]) <= 18 and outputs(True, stops) == expected


def test_cache_is_not_offered_for_import_while_a_step_may_write_to_it(checkpoint):
    engine, order = make_engine(checkpoint("llama"), max_seqs=1), []
    keep_device_busy(engine)
    after_read(engine.runner, lambda plan, tokens: order.append("read") or tokens)
    cancelled, imported = request(prompt(5)), request(prompt(9), route=Route.IMPORT)
    engine.scheduler.add(cancelled), engine.scheduler.add(imported)
    list(engine.step())
    engine.scheduler.remove(cancelled)
    for events in engine.step():
        order += [(owner, type(event)) for owner, event in events]
    assert order == ["read", (imported, Admitted)]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("family", ["glm5_next", "deepseek_v32", "llama"])
def test_non_finite_logits_fail_one_request_and_leave_nothing(checkpoint, family, overlap):
    engine = make_engine(checkpoint(family), max_seqs=2)
    set_overlap(engine, overlap)
    good = [token for token in prompt(40) if token != 7]
    (expected,) = run(engine, [request(good)])
    assert 7 not in ids(expected)
    engine.runner.model._vocabulary._embedding[7] = torch.nan
    bad, beside, after = run(engine, [request([*good, 7, 7]), request(good), request(good)])
    assert bad == [Failed("the model produced non-finite logits")]
    assert ids(beside) == ids(after) == ids(expected)


def test_the_plans_alone_drive_another_rank_to_the_same_cache(checkpoint):
    driver, other = (make_engine(checkpoint("kimi_linear"), chunk_size=16) for _ in range(2))
    replayed = []

    def compare(plan, tokens):
        assert tokens == replayed.pop(0)
        return tokens

    before_forward(
        driver.runner, lambda plan: replayed.append(other.runner.run(copy.deepcopy(plan)))
    )
    after_read(driver.runner, compare)
    run(driver, [request(prompt(n), sampling=RANDOM) for n in (20, 35)], stagger=1)
    pools = driver.runner.cache.tensors, other.runner.cache.tensors
    assert all(same_bits(a, b) for a, b in zip(*pools, strict=True))


def test_sizes(checkpoint):
    layout = make_engine(checkpoint("glm5_next")).runner.cache.layout

    def sized(budget=CPU_CACHE_BYTES, positions=10**9, **settings):
        return size_cache(EngineConfig("model", **settings), layout, positions, budget)

    pages, slots, context, *_ = sized()
    assert pages * layout.page_bytes + slots * layout.slot_bytes < 2 << 30
    assert (slots, context) == (256, pages * 16)
    assert sized(budget=100 * layout.slot_bytes).slots in (29, 30)
    assert sized(positions=64, max_seqs=3, no_prefix_cache=True)[:3] == (12, 3, 64)
    budget = 100 * layout.slot_bytes
    assert sized(budget).snapshots == 20
    assert sized(budget, state_checkpoints=0).pages > sized(budget).pages
    assert sized(cache_tokens=17).pages == 2
    with pytest.raises(ConfigError, match="past the model's 64 positions"):
        sized(positions=64, max_model_len=65)
    with pytest.raises(ConfigError, match="does not fit a cache of 32 tokens"):
        sized(cache_tokens=32, max_model_len=33)
    with pytest.raises(ConfigError, match="lower --max-seqs"):
        sized(budget=layout.slot_bytes, max_seqs=2)
