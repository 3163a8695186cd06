"""A prompt's graph changes no result: on a GPU, and on a CPU with graphs that are emulated."""

import json

import pytest

from disagg.engine.request import LayersLaunched, Route
from tests.oracle.tiny_models import prompt
from tests.planner.measured import timing_of
from tests.support.engines import assert_same, make_engine, request, run
from tests.support.graphs import emulate_graphs


@pytest.fixture
def engines(device, monkeypatch, checkpoint):
    """An eager engine, one with graphs, and the lengths of the prompts that replayed one."""

    def make(family, **settings):
        folder, lengths = checkpoint(family), []
        settings |= dict(device=device.type, chunk_size=40, max_seqs=5)
        eager = make_engine(folder, enforce_eager=True, **settings)
        if device.type == "cpu":
            emulate_graphs(monkeypatch)
        engine = make_engine(folder, **settings)
        if graphs := engine.runner.forward_pass._prompts:
            own = graphs.run
            graphs.run = lambda plan: lengths.append(len(plan[0].tokens)) or own(plan)
        return eager, engine, lengths

    return make


@pytest.mark.parametrize(("family", "drafts"), [("llama", 0), ("qwen3", 2)])
def test_lone_prompts_get_the_same_tokens(engines, family, drafts):
    """Each after a longer one has left its rows. The first goes on in a second chunk."""
    eager, engine, lengths = engines(family, speculative_tokens=drafts)
    for length in (71, 32, 17, 1):
        ours, theirs = (run(e, [request(prompt(length, length), 7)]) for e in (engine, eager))
        assert_same(ours, theirs)
    assert lengths == [40, 32, 17, 1]


def test_padding_writes_to_no_page_and_a_cached_prefix_is_read(engines):
    eager, engine, lengths = engines("llama", no_prefix_cache=False)
    for tokens in (prompt(36), prompt(3, 1), prompt(36) + prompt(9, 2)):
        assert_same(run(engine, [last := request(tokens, 7)]), run(eager, [request(tokens, 7)]))
    assert last.cached == 32 and lengths == [36, 3]


def test_prompts_together_get_the_same_tokens(engines):
    eager, engine, lengths = engines("llama")
    assert_same(*(run(e, [request(prompt(n, n), 7) for n in (9, 20)]) for e in (engine, eager)))
    assert not lengths


def test_a_kv_transfer_hears_of_its_layers_at_once(engines):
    _, engine, lengths = engines("llama")
    engine.scheduler.add(request(prompt(20), route=Route.EXPORT))
    events = [event for events in engine.step() for _, event in events]
    layers = [event.layers for event in events if isinstance(event, LayersLaunched)]
    assert layers == [engine.runner.model.layer_count - 1] and lengths == [20]


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5", "deepseek_v32"])
def test_only_a_dense_gqa_model_has_them_and_the_planner_knows(engines, checkpoint, family):
    timing = timing_of(json.loads((checkpoint(family) / "config.json").read_text()))
    planned = timing._has_prompt_graph(timing.blank._replace(tokens=16))
    assert bool(engines(family)[1].runner.forward_pass._prompts) == planned == (family == "llama")
