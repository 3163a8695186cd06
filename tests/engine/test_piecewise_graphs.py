"""Piecewise graphs change no result: on a GPU, and on a CPU with graphs that are emulated."""

import pytest
import torch

from disagg.common.errors import ConfigError
from disagg.engine.request import LayersLaunched, Route
from disagg.models.layers.indexer import Indexer
from tests.oracle import kimi_k3
from tests.oracle.tiny_models import prompt
from tests.support.engines import assert_same, make_engine, request, run
from tests.support.graphs import emulate_graphs


@pytest.fixture
def engines(device, monkeypatch):
    """An eager engine, one with graphs, and the sizes of the steps that replayed them."""

    def make(folder, **settings):
        settings |= dict(device=device.type, chunk_size=40, max_seqs=5)
        eager, sizes = make_engine(folder, enforce_eager=True, **settings), []
        if device.type == "cpu":
            emulate_graphs(monkeypatch)
        engine = make_engine(folder, **settings)
        graphs = engine.runner.forward_pass._piecewise
        graphs.run = lambda ids, *rest, own=graphs.run: sizes.append(len(ids)) or own(ids, *rest)
        return eager, engine, sizes

    return make


def check_mixed_load(eager, engine, sizes):
    """Chunks beside decodes, at several sizes, each after a larger one has left its rows."""

    def load():
        return [request(prompt(length), 7) for length in (71, 3, 37, 16, 1)]

    assert_same(run(engine, load(), stagger=2), run(eager, load(), stagger=2))
    assert min(sizes) < 16 < 32 < max(sizes)


@pytest.mark.parametrize("family", ["glm5_next", "kimi_linear", "glm_moe_dsa", "qwen3_next"])
def test_a_mixed_load_gets_the_same_tokens(engines, checkpoint, family):
    check_mixed_load(*engines(checkpoint(family)))


@pytest.mark.gpu
def test_running_out_of_memory_on_a_second_stream_is_named(checkpoint, monkeypatch):
    def queries(*args, own=Indexer.queries):
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("1 MiB is free")
        return own(*args)

    monkeypatch.setattr(Indexer, "queries", queries)
    with pytest.raises(ConfigError, match="do not fit in GPU memory"):
        make_engine(checkpoint("glm_moe_dsa"), device="cuda")


def test_with_attention_residuals(engines, tmp_path):
    check_mixed_load(*engines(kimi_k3.make(tmp_path)))


def test_with_draft_tokens_whose_state_is_committed_later(engines, drafting):
    check_mixed_load(*engines(drafting("glm5_next"), speculative_tokens=2))


def test_a_kv_transfer_hears_of_each_layer(engines, checkpoint):
    *both, sizes = engines(checkpoint("glm5_next"))
    for engine in both:
        engine.scheduler.add(request(prompt(20), route=Route.EXPORT))
        events = [event for events in engine.step() for _, event in events]
        layers = [event.layers for event in events if isinstance(event, LayersLaunched)]
        assert layers == list(range(1, engine.runner.model.layer_count))
    assert sizes == [20]
