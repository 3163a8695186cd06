import random

import pytest
import torch

from disagg_kernels.sampling import Rule, Rules, pick_tokens
from disagg_kernels.sampling.noise import gumbel_noise


def expected_token(scores, rule):
    ids = torch.arange(len(scores))
    if rule.mask is not None:
        bits = int.from_bytes(rule.mask, "little")
        ids = ids[[bool(bits >> n & 1) for n in range(len(scores))]]
    scores = scores[ids].double()
    if rule.temperature:
        scaled = (scores - scores.max()) / rule.temperature
        seed = torch.tensor(rule.seed - (rule.seed >> 63 << 64))
        noisy = scaled + gumbel_noise(seed, torch.tensor(rule.number), ids)
        ranked = scores.sort(descending=True).values[: rule.top_k or None]
        shares = (ranked / rule.temperature).softmax(0)
        least = ranked[max(int((shares.cumsum(0) - shares < rule.top_p).sum()) - 1, 0)]
        scores = noisy.where((scaled.exp() >= rule.min_p) & (scores >= least), -torch.inf)
    return int(ids[scores.argmax()])


@pytest.mark.parametrize("vocabulary", [37, 9001])
def test_each_row_follows_its_own_rule(kernels, device, vocabulary):
    rng = random.Random(0)
    masks = [None, rng.randbytes(2), rng.randbytes(vocabulary)]  # one too short, and one too long
    rules = [
        Rule(temperature, min_p, rng.getrandbits(64), rng.randrange(10**6), mask)
        for temperature in (0, 0.5, 3)
        for min_p in (0, 0.4)
        for mask in masks
    ]
    scores, sent = torch.randn(len(rules), vocabulary), Rules.send(rules, vocabulary, device)
    picked = kernels.bind(pick_tokens)(scores.to(device), sent)
    assert picked.tolist() == list(map(expected_token, scores, rules))


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("vocabulary", [37, 8100])
def test_top_k_and_top_p_give_the_token_that_a_sort_would(kernels, device, vocabulary, ties):
    rng = random.Random(1)
    rules = [
        Rule(rng.choice([0.7, 2]), 0, rng.getrandbits(64), 3, mask, top_k, top_p)
        for mask in (None, rng.randbytes(2))
        for top_k in (0, 1, 30, 700, 8000, 10**9)
        for top_p in (0, 0.83, 1)
    ]
    scores = torch.randn(len(rules), vocabulary) - torch.rand(len(rules), 1) * 4
    scores = scores.round() if ties else scores
    picked = kernels.bind(pick_tokens)(scores.to(device), Rules.send(rules, vocabulary, device))
    assert picked.tolist() == list(map(expected_token, scores, rules))


def test_noise_alone_decides_between_equal_scores(kernels, device):
    """Among 5,000 the winner's uniform number is tiny; among 3 it is not."""
    for vocabulary in (3, 5000):
        rules, scores = [Rule(1, seed=7, number=n) for n in range(12)], torch.zeros(12, vocabulary)
        picked = kernels.bind(pick_tokens)(scores.to(device), Rules.send(rules, vocabulary, device))
        assert picked.tolist() == list(map(expected_token, scores, rules))


def test_the_lowest_of_equal_tokens_is_the_greedy_one(kernels, device):
    scores = torch.zeros(1, 9000, device=device)
    scores[0, [4100, 8196, 4200]] = 1
    assert kernels.bind(pick_tokens)(scores, Rules.send([Rule()], 9000, device)) == 4100


@pytest.mark.filterwarnings("ignore:invalid value")  # from the interpreter's NumPy
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_scores_that_are_not_finite_still_give_a_token_id(kernels, device, bad):
    """The next step looks it up before the host has seen that the request failed."""
    rules = Rules.send(
        [Rule(), Rule(1), Rule(1, 0.5, mask=b"\0"), Rule(1, top_k=3, top_p=0.5)], 50, device
    )
    picked = kernels.bind(pick_tokens)(torch.full((4, 50), bad, device=device), rules)
    assert all(0 <= token < 50 for token in picked.tolist())
