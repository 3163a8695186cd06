"""Warm equals cold, and what is computed again is what has to be."""

import pytest
import torch

from disagg.engine.request import Admitted, Failed, Sampled
from disagg.engine.scheduler import prefix_cache
from tests.oracle.tiny_models import prompt
from tests.support.engines import (
    count,
    ids,
    make_engine,
    request,
    run,
    set_overlap,
)

PAGE = 16


class Pair:
    """An engine with a prefix cache, checked against one without."""

    def __init__(self, folder, **settings):
        self.warm = make_engine(folder, **settings)
        self._cold = make_engine(folder, no_prefix_cache=True, **settings)

    def cached(self, *prompts, new=4, **fields):
        """Runs them together, and gives the tokens that each found cached."""
        requests, found = [request(p, new, **fields) for p in prompts], {}
        outputs = {r: [] for r in requests}
        self.warm.scheduler.waiting.extend(requests)
        while self.warm.scheduler.waiting or self.warm.scheduler.admitted:
            for owner, event in (each for events in self.warm.step() for each in events):
                if isinstance(event, Admitted):
                    found.setdefault(owner, event.cached_tokens)
                elif isinstance(event, Sampled):
                    outputs[owner].append(event.token)
        expected = run(self._cold, [request(p, new) for p in prompts])
        for ours, theirs in zip(outputs.values(), expected, strict=True):
            assert ids(ours) == ids(theirs)
            assert [t.logprob for t in ours] == pytest.approx([t.logprob for t in theirs], abs=1e-3)
        self.reply = ids(expected[-1])
        return [found[r] for r in requests]


@pytest.mark.parametrize("family", ["glm5_next", "kimi_linear", "deepseek_v32", "llama"])
def test_a_repeat_computes_at_most_a_page_and_a_follow_up_reuses_the_reply(
    checkpoint, device, family
):
    pair = Pair(checkpoint(family), chunk_size=40, device=device.type)
    for length, cached in ((71, 64), (64, 48), (65, 64), (16, 0)):
        tokens = prompt(length, seed=length)
        assert pair.cached(tokens) + pair.cached(tokens) == [0, cached]
    first = prompt(21, seed=1)
    pair.cached(first, new=30)
    assert pair.cached(first + pair.reply + prompt(9, seed=2)) == [48]


def test_a_shared_system_prompt_is_checkpointed_where_requests_part(checkpoint):
    pair, system = Pair(checkpoint("glm5_next")), prompt(37)
    questions = [system + prompt(30, seed=n) for n in (1, 2, 3)]
    assert [pair.cached(question) for question in questions] == [[0], [0], [32]]


def test_a_checkpoint_is_of_the_position_that_it_claims(checkpoint):
    """No chunk of 12 ends at the page's 16."""
    pair, tokens = Pair(checkpoint("kimi_linear"), chunk_size=12), prompt(24)
    assert pair.cached(tokens) + pair.cached(tokens[:16] + prompt(7, seed=1)) == [0, 16]


@pytest.mark.parametrize("chunk_size", [15, 29, 30, 31, 32, 512])
def test_a_checkpoint_just_inside_a_chunk(checkpoint, device, chunk_size):
    pair = Pair(checkpoint("glm5_next"), chunk_size=chunk_size, device=device.type)
    assert pair.cached(prompt(45)) + pair.cached(prompt(45)) == [0, 32]


@pytest.mark.parametrize(("length", "cached"), [(140, 80), (105, 48), (90, 0)])
def test_a_long_prompt_whose_end_is_rewritten_resumes_a_chunk_before_it(
    checkpoint, device, monkeypatch, length, cached
):
    monkeypatch.setattr(prefix_cache, "LEAST_SAVED_TOKENS", 48)
    pair, tokens = Pair(checkpoint("glm5_next"), chunk_size=36, device=device.type), prompt(length)
    pair.cached(tokens, new=1)
    assert count(pair.warm, "step_seconds_count", phase="prefill") == -(-length // 36)
    assert pair.cached(tokens[:-15] + prompt(20, seed=1)) == [cached]


def test_the_only_checkpoint_goes_to_the_end_of_a_long_prompt(checkpoint, monkeypatch):
    monkeypatch.setattr(prefix_cache, "LEAST_SAVED_TOKENS", 48)
    pair = Pair(checkpoint("glm5_next"), chunk_size=36, state_checkpoints=1)
    assert pair.cached(prompt(140), new=1) + pair.cached(prompt(140)) == [0, 128]


@pytest.mark.parametrize("family", ["llama", "kimi_linear"])
def test_equal_prompts_that_arrive_together_are_computed_once(checkpoint, family):
    assert Pair(checkpoint(family)).cached(*[prompt(90)] * 3) == [0, 80, 80]


def test_only_equal_salts_share(checkpoint):
    pair, tokens = Pair(checkpoint("llama")), prompt(40)
    assert [pair.cached(tokens, salt=salt)[0] for salt in ("a", "b", "", "a")] == [0, 0, 0, 32]


@pytest.mark.parametrize(
    "room", [dict(cache_tokens=5 * PAGE), dict(state_checkpoints=2)], ids=["pages", "checkpoints"]
)
def test_the_longest_unused_is_evicted(checkpoint, room):
    pair = Pair(checkpoint("kimi_linear"), prefix_cache_host_gib=0, **room)
    a, b, c = (prompt(35, seed=n) for n in range(3))
    assert [pair.cached(p)[0] for p in (a, b, a, c, a, b)] == [0, 0, 32, 0, 32, 0]


def test_a_reply_keeps_one_checkpoint(checkpoint):
    pair = Pair(checkpoint("kimi_linear"))
    pair.cached(prompt(20), new=50)
    assert pair.warm.scheduler.prefixes.snapshots.kept == 2  # and the prompt one


@pytest.mark.parametrize("overlap", [False, True])
def test_non_finite_logits_leave_nothing_to_reuse(checkpoint, overlap):
    pair, tokens = Pair(checkpoint("glm5_next")), prompt(40)
    set_overlap(pair.warm, overlap)
    pair.cached(tokens)
    for tensor in pair.warm.runner.cache.tensors:
        tensor.fill_(torch.nan)
    assert isinstance(run(pair.warm, [request(tokens + prompt(20))])[0][0], Failed)
    assert pair.cached(tokens + prompt(20)) == [0]
