"""Drafts change how many steps a reply takes, and nothing else."""

import functools
import itertools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from disagg.common.errors import ModelError
from disagg.engine.request import LogitBias, Sampled, SamplingParams
from disagg.engine.scheduler.forecast import OutputForecast
from disagg_kernels.sampling import Rule, Rules, pick_tokens
from tests.oracle import draft_layer, kimi_k3, tiny_models
from tests.oracle.tiny_models import assert_matches, prompt
from tests.support.engines import assert_same, count, ids, make_engine, request, run, set_overlap

FAMILIES = ["glm5_next", "glm_moe_dsa", "deepseek_v32", "deepseek_v3"]
WARM = SamplingParams(temperature=0.8, top_p=0.9, seed=7)


@functools.cache
def oracle_of(folder):
    return draft_layer.Forward(folder)


def acceptance(engine):
    """The steps that verified drafts, and the tokens that they gave."""
    value = engine.metrics.registry.get_sample_value
    return value("disagg_acceptance_length_count"), value("disagg_acceptance_length_sum")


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


def test_each_draft_is_drawn_with_the_noise_that_will_verify_it(drafting):
    engine = make_engine(drafting("deepseek_v3"), speculative_tokens=3)
    seen, layer = [], engine.runner.model.draft
    layer.logits = lambda x, own=layer.logits: seen.append(own(x)) or seen[-1]
    asked, checked = request(prompt(21), 30, sampling=SamplingParams(temperature=5, seed=7)), 0
    for reply in steps_of(engine, asked):
        if seen and asked.slot >= 0:
            logits, rules = (
                torch.cat(seen),
                [Rule(5, seed=7, number=len(reply) + n) for n in range(3)],
            )
            drawn = pick_tokens.on("reference")(
                logits, Rules.send(rules, logits.shape[1], logits.device)
            )
            assert engine.runner._table.drafts[asked.slot].tolist() == drawn.tolist()
            checked += 1
        seen.clear()
    steps, tokens = acceptance(engine)
    assert checked >= 3 and tokens > steps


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


def test_a_swap_takes_its_own_uncommitted_tokens_and_no_others(drafting, device):
    """The second request is swapped after every step: first in its prefill, in a slot that has the
    first one's last tokens."""
    folder, settings = drafting("glm5_next"), dict(chunk_size=20, max_seqs=1, device=device.type)
    engine, asked = make_engine(folder, speculative_tokens=3, **settings), request(prompt(50), 20)
    run(engine, [request(prompt(9, seed=1), 8)])
    swapped_at = [0]
    for reply in steps_of(engine, asked):  # noqa: B007
        if asked.runnable and asked.computed > swapped_at[-1] + 1:
            swapped_at.append(asked.computed)
            engine.scheduler._preempt(asked)
    assert swapped_at[1] < 50 < swapped_at[-3] and not count(engine, "recomputed_tokens_total")
    assert_same([reply], run(make_engine(folder, **settings), [request(prompt(50), 20)]))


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


@pytest.mark.parametrize(
    ("family", "drafts", "cache_tokens"),
    [("kimi_linear", 3, 160), ("llama", "auto", 2048), ("glm5_next", "auto", 160)],
)
def test_without_an_mtp_layer_drafts_are_n_grams(checkpoint, family, drafts, cache_tokens, device):
    """A bias keeps the replies to a few tokens, so that they repeat themselves."""
    few = LogitBias(np.array([5, 6]), np.full(2, 30, np.float32))

    def load():
        greedy, warm = SamplingParams(logit_bias=few), WARM._replace(logit_bias=few)
        return [
            request(prompt(n), 45, sampling=s) for n, s in ((30, greedy), (3, warm), (16, WARM))
        ]

    common = dict(chunk_size=20, device=device.type)
    plain, first = make_engine(checkpoint(family), **common), load()
    engine = make_engine(
        checkpoint(family), speculative_tokens=drafts, cache_tokens=cache_tokens, **common
    )
    set_overlap(engine, True)
    assert_same(run(engine, load(), stagger=2), run(plain, first, stagger=2))
    steps, tokens = acceptance(engine)
    assert tokens > 1.2 * steps > 0
    turns = [request([*first[0].tokens, *prompt(5)]) for _ in range(2)]  # from the reply's snapshot
    assert_same(run(engine, turns[:1]), run(plain, turns[1:]))
    assert turns[0].cached == turns[1].cached or cache_tokens < 2048


@pytest.mark.parametrize("family", ["glm5_next", "deepseek_v3"])
def test_the_number_of_drafts_may_change_in_any_step(drafting, family, device):
    """Steps with none overlap, and must still fill the MTP layer's KV cache."""
    common, engines = dict(chunk_size=20, device=device.type), []
    for drafts in (0, 3, "auto"):
        engines.append(make_engine(drafting(family), speculative_tokens=drafts, **common))
        set_overlap(engines[-1], True)
    lengths = itertools.cycle([0, 0, 5, 5, 0, 1, 2, 3, 3, 3, 0])
    engines[-1]._drafting.length.choose = lambda available: next(lengths)
    expected, *replies = (
        run(engine, [request(prompt(30), 60, sampling=WARM), request(prompt(7), 50)], stagger=3)
        for engine in engines
    )
    for reply in replies:
        assert_same(reply, expected)
    steps, tokens = acceptance(engines[-1])
    assert tokens > 1.2 * steps
    turn = request([*prompt(30), *ids(expected[0])], 1)
    rows = []
    for engine in engines[1:]:
        cache, prefixes = engine.runner.cache, engine.scheduler.prefixes
        pages = [engine.scheduler.pages.find(key) for key in prefixes.start_of(turn).match.keys]
        assert len(pages) == 5
        pools = zip(cache.layout.parts, cache.tensors, strict=True)
        rows.append([pool[-1, pages] for part, pool in pools if part.part.paged])
    torch.testing.assert_close(*rows, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["glm5_next", "glm_moe_dsa"])
def test_later_drafts_share_the_first_one_s_rows_if_the_model_says_so(drafting, family):
    overrides = {"index_share_for_mtp_iteration": True}
    overrides = {"text_config": overrides} if family == "glm5_next" else overrides
    engine = make_engine(drafting(family), speculative_tokens=3, hf_overrides=overrides)
    attention, seen = engine.runner.model.draft.block.attention, []
    attend = attention._attend_selected
    attention._attend_selected = lambda *given: seen.append(given[3]) or attend(*given)
    asked = request(prompt(50), 12)
    *_, reply = steps_of(engine, asked)
    assert_same([reply], run(make_engine(drafting(family)), [request(prompt(50), 12)]))
    assert len(seen) >= 9
    for first, second, third in zip(*[iter(seen)] * 3, strict=True):
        assert second is third and len(second.rows) == 1
        count = int(second.counts)
        assert second.rows[0, :count].tolist() in first.rows[:, :count].tolist()


def test_a_missing_mtp_layer_is_named(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("deepseek_v3"), tmp_path / "stripped")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | dict(num_nextn_predict_layers=1)))
    with pytest.raises(ModelError, match=r"layers\.4\.enorm"):
        make_engine(folder, speculative_tokens=1)
