"""A decode step's graph, which samples too, changes no result: on a GPU, and on a CPU with graphs
that are emulated."""

import numpy as np
import pytest
import torch

from disagg.engine.request import Failed, LogitBias, SamplingParams
from tests.engine.test_speculation import acceptance
from tests.oracle.tiny_models import prompt
from tests.support.engines import assert_same, ids, make_engine, request, run, set_overlap
from tests.support.graphs import emulate_graphs


@pytest.fixture
def engines(device, monkeypatch):
    """An eager engine, one with graphs, and the rows of each eager call of its sampler."""

    def make(folder, **settings):
        settings |= dict(device=device.type, chunk_size=16, max_seqs=4)
        eager, calls = make_engine(folder, enforce_eager=True, **settings), []
        if device.type == "cpu":
            emulate_graphs(monkeypatch)
        engine = make_engine(folder, **settings)
        for each in (eager, engine):
            set_overlap(each, True)
        sampler = engine.runner._sampler
        sampler.sample = lambda x, *rest, own=sampler.sample: calls.append(len(x)) or own(x, *rest)
        return eager, engine, calls

    return make


def bias(**by_token):
    tokens = [int(name[1:]) for name in by_token]
    return LogitBias(np.array(tokens), np.array(list(by_token.values()), np.float32))


def varied_load():
    """More requests than slots, of several lengths, so that each slot and each row of a graph is
    taken over from a request with other settings."""
    stop = dict(logit_bias=bias(t9=50), min_tokens=6, barred_stops=np.array([9]))
    settings = [
        dict(repetition_penalty=3, frequency_penalty=0.5),
        dict(temperature=1.5, top_p=0.8, seed=3),
        stop,
        dict(temperature=1, top_k=4, presence_penalty=2, logit_bias=bias(t5=2, t7=3)),
        dict(),
        stop | dict(presence_penalty=1),
        dict(temperature=2, min_p=0.1, logit_bias=bias(t3=-9)),
    ]
    return [
        request(
            prompt(3 + n),
            (5, 14, 9)[n % 3],
            sampling=SamplingParams(**each),
            stop_tokens=frozenset(each.get("barred_stops", ())),
            logprobs=(None, 0, 3, 40)[n % 4],
        )
        for n, each in enumerate(settings)
    ]


def assert_graphs_agree(eager, engine, calls):
    replies, expected = run(engine, varied_load()), run(eager, varied_load())
    assert_same(replies, expected)
    for ours, theirs in zip(replies, expected, strict=True):
        assert [t.logprob for t in ours] == pytest.approx([t.logprob for t in theirs], abs=1e-3)
    assert ids(replies[2]).index(9) == ids(replies[5]).index(9) == 6
    assert len(calls) <= len(replies)  # only beside a prompt


@pytest.mark.parametrize("family", ["glm5_next", "qwen3"])
def test_every_sampling_parameter(engines, checkpoint, family):
    assert_graphs_agree(*engines(checkpoint(family)))


@pytest.mark.parametrize(("family", "drafts"), [("glm5_next", 3), ("deepseek_v3", "auto")])
def test_with_an_mtp_layer(engines, drafting, family, drafts):
    eager, engine, calls = engines(drafting(family), speculative_tokens=drafts)
    assert_graphs_agree(eager, engine, calls)
    steps, tokens = acceptance(engine)
    assert (steps, tokens) == acceptance(eager) and tokens > steps


def test_with_n_gram_drafts(engines, checkpoint):
    *both, _ = engines(checkpoint("kimi_linear"), speculative_tokens=2)
    repeating = SamplingParams(logit_bias=bias(t5=50))
    replies = [
        run(engine, [request(prompt(9), 12, sampling=repeating), request(prompt(4), 12)])
        for engine in both
    ]
    assert_same(*replies)
    steps, tokens = acceptance(both[1])
    assert tokens > steps


def test_non_finite_logits_fail_their_own_request(engines, checkpoint):
    eager, engine, _ = engines(checkpoint("qwen3", tie_word_embeddings=False))
    (expected,) = run(eager, [request(prompt(5), 4)])
    spoilt = min(set(range(50)) - {*prompt(5), *ids(expected)})
    with torch.inference_mode():
        engine.runner.model._vocabulary._embedding[spoilt] = torch.nan
    forced = SamplingParams(logit_bias=bias(**{f"t{spoilt}": 50}))
    failed, other = run(engine, [request(prompt(5), 4, sampling=forced), request(prompt(5), 4)])
    assert failed[0].id == spoilt and isinstance(failed[1], Failed)
    assert_same([other], [expected])
