"""Drafts change how many steps a reply takes, and nothing else."""

import functools
import itertools
import json
import shutil

import pytest
import torch
import transformers

from disagg.common.errors import ConfigError, ModelError
from disagg.engine.request import Sampled, SamplingParams
from disagg.engine.scheduler.forecast import OutputForecast
from tests.oracle import draft_layer, kimi_k3, tiny_models
from tests.oracle.tiny_models import assert_matches, prompt
from tests.support.engines import ids, make_engine, request, run

FAMILIES = ["glm5_next", "glm_moe_dsa", "deepseek_v32", "deepseek_v3"]
WARM = SamplingParams(temperature=0.8, top_p=0.9, seed=7)


@functools.cache
def oracle_of(folder):
    return draft_layer.Forward(folder)


def acceptance(engine):
    """The steps that verified drafts, and the tokens that they gave."""
    value = engine.metrics.registry.get_sample_value
    return value("disagg_acceptance_length_count"), value("disagg_acceptance_length_sum")


def assert_same(replies, expected):
    assert list(map(ids, replies)) == list(map(ids, expected))
    for ours, theirs in zip(itertools.chain(*replies), itertools.chain(*expected), strict=True):
        assert ours.top_logprobs == pytest.approx(theirs.top_logprobs, abs=1e-3)


def steps_of(engine, asked):
    """Yields the tokens so far after each step."""
    engine.scheduler.add(asked)
    tokens = []
    while engine.scheduler.admitted or engine.scheduler.waiting:
        for events in engine.step():
            tokens += [event.token for _, event in events if isinstance(event, Sampled)]
        yield tokens


@pytest.mark.parametrize("family", ["glm5_next", "glm_moe_dsa"])
def test_none_some_or_all_of_the_drafts_are_accepted(drafting, family, device):
    """The drafts are replaced by the true reply, up to a wrong token."""
    folder, tokens, settings = drafting(family), prompt(21), dict(device=device.type)
    (plain,) = run(make_engine(folder, **settings), [request(tokens, 30)])
    assert_matches(oracle_of(folder).model, tokens, plain)
    engine = make_engine(folder, speculative_tokens=3, no_prefix_cache=True, **settings)
    for right, steps in (([0], 28), ([3], 7), ([1, 3, 0, 2], 12)):
        asked, counts, before = request(tokens, 30), itertools.cycle(right), acceptance(engine)[0]
        for reply in steps_of(engine, asked):
            if len(reply) >= 2:
                drafts = torch.tensor([*ids(plain), 0, 0, 0][len(reply) :][:3])
                drafts[next(counts) :][:1] ^= 1
                with torch.inference_mode():
                    engine.runner._table.drafts[asked.slot] = drafts
        assert_same([reply], [plain])
        assert acceptance(engine)[0] - before == steps


def assert_drafts_match(engine, forward):
    """Every draft's logits in a reply, after a prompt of several chunks."""
    seen, layer = [], engine.runner.model.draft
    layer.logits = lambda x, own=layer.logits: seen.append(own(x)) or seen[-1]
    asked, checked = request(prompt(37), 12), 0
    for _ in steps_of(engine, asked):
        if seen and asked.slot >= 0:
            expected = draft_layer.draft_logits(forward, asked.tokens, depth=3).float()
            torch.testing.assert_close(torch.cat(seen).cpu(), expected, atol=1e-3, rtol=0)
            checked += 1
        seen.clear()
    assert checked >= 3


@pytest.mark.parametrize("family", FAMILIES)
def test_the_draft_layer_matches_an_uncached_forward(drafting, family, device):
    settings = dict(speculative_tokens=3, chunk_size=15, device=device.type)
    engine = make_engine(drafting(family), **settings)
    engine.runner.forward_pass._graphs.clear()  # which would hide the logits
    assert_drafts_match(engine, oracle_of(drafting(family)))
    steps, tokens = acceptance(engine)
    assert tokens > steps


def test_kimi_k3s_draft_layer_matches_an_uncached_forward(tmp_path):
    folder = kimi_k3.make(tmp_path, num_nextn_predict_layers=1)
    engine = make_engine(folder, speculative_tokens=3, chunk_size=15)
    assert_drafts_match(engine, kimi_k3.load(folder))


def test_that_forward_matches_transformers_own_draft_model(drafting):
    if not hasattr(transformers.modeling_layers, "MtpModel"):
        pytest.skip("this transformers has no MTP model")
    folder, tokens = drafting("deepseek_v3"), prompt(30)
    forward, model = oracle_of(folder), tiny_models.load(folder / "plain")
    model.config.name_or_path, model.config.num_mtp_layers = str(folder), 1
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.4.*"]  # where it looks
    theirs = transformers.modeling_layers.MtpModel.from_pretrained(model)
    with torch.no_grad():
        hidden, positions = forward.hidden(tokens[:-1])[None], torch.arange(1, 30)[None]
        _, logits, _ = theirs(torch.tensor([tokens[1:]]), hidden, None, positions, None)
    expected = draft_layer.draft_logits(forward, tokens, depth=1)
    torch.testing.assert_close(logits[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("glm5_next", dict(speculative_tokens=3)),
        ("glm5_next", dict(speculative_tokens=2, cache_tokens=112, host_cache_gib=1)),
        ("deepseek_v3", dict(speculative_tokens=1, cache_tokens=112, no_prefix_cache=True)),
    ],
)
def test_a_mixed_load_gets_the_tokens_of_plain_decoding(drafting, family, settings, device):
    """Greedy, sampled, penalised and stopped replies, beside prompts and through preemptions."""

    def load(stop=()):
        return [
            request(prompt(30), 40, sampling=WARM),
            request(prompt(1), 25),
            request(prompt(45), 20, sampling=WARM._replace(repetition_penalty=1.3)),
            request(prompt(16), 33, sampling=WARM._replace(seed=8), stop_tokens=frozenset(stop)),
            request(prompt(9), 2),
        ]

    common = dict(chunk_size=20, device=device.type)
    expected = run(make_engine(drafting(family), **common), load())
    stop = expected[3][20].id
    del expected[3][ids(expected[3]).index(stop) + 1 :]
    engine = make_engine(drafting(family), **common, **settings)
    engine.scheduler.forecast = OutputForecast(recomputes=False)  # which admits too many
    assert_same(run(engine, load([stop]), stagger=2), expected)
    steps, tokens = acceptance(engine)
    assert tokens > 1.2 * steps
    assert bool(engine.scheduler.preemptions) == ("cache_tokens" in settings)


def test_a_follow_up_turn_goes_on_from_the_reply(drafting, device):
    folder = drafting("glm5_next")
    engine, first = (
        make_engine(folder, speculative_tokens=3, device=device.type),
        request(prompt(20), 40),
    )
    run(engine, [first])
    assert acceptance(engine)[1] > 1.5 * acceptance(engine)[0]
    turn = request([*first.tokens, *prompt(5)])
    assert engine.scheduler.prefixes.start_of(turn).match.usable == 3
    (reply,) = run(engine, [turn])
    assert_matches(oracle_of(folder).model, turn.tokens[:65], reply)


def test_a_page_is_not_reused_before_another_token(drafting):
    """Its last row in the draft layer depends on that token."""
    engine, tokens = make_engine(drafting("glm_moe_dsa"), speculative_tokens=1), prompt(40)
    run(engine, [request(tokens)])
    start_of = engine.scheduler.prefixes.start_of
    assert start_of(request([*tokens[:33], 1, 2])).match.usable == 2
    assert start_of(request([*tokens[:32], tokens[32] ^ 1, 1, 2])).match.usable == 1


def test_the_longest_request_has_room_for_its_drafts(drafting):
    engine = make_engine(drafting("glm5_next"), speculative_tokens=4, cache_tokens=48)
    assert engine.max_model_len == 41
    assert len(run(engine, [request(prompt(20), 21)])[0]) == 21


def test_a_model_without_a_draft_layer_is_refused(checkpoint, tmp_path):
    for family in ("llama", "kimi_linear"):
        with pytest.raises(ConfigError, match=r"--speculative-tokens: .* no draft"):
            make_engine(checkpoint(family), speculative_tokens=1)
    folder = shutil.copytree(checkpoint("deepseek_v3"), tmp_path / "stripped")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | dict(num_nextn_predict_layers=1)))
    with pytest.raises(ModelError, match=r"layers\.4\.enorm"):
        make_engine(folder, speculative_tokens=1)
