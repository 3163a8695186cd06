"""N-gram drafts, and the choice of how many draft tokens a step has."""

import random
from array import array
from collections import Counter

import pytest

from disagg.engine.speculative.draft_length import DraftLength
from disagg.engine.speculative.ngram import NgramIndex


@pytest.mark.parametrize("kind", [list, lambda tokens: array("i", tokens)])
def test_an_edit_is_guessed_from_its_input(kind):
    """The reply copies a file in which [1, 2, 3] is on every line, and changes one token."""
    file = [token for line in range(10, 3010) for token in (1, 2, 3, line, 5000 + line)]
    reply, index = [*file[503:600], 9999, *file[601:700]], NgramIndex()
    tokens, right = kind(file), []
    for place, token in enumerate(reply):
        right.append(index.following(tokens, 1) == [token])
        tokens.append(token)
        if place == 50:
            assert index.following(tokens, 4) == reply[51:55]
    assert all(right[3:97]) and not right[97] and all(right[105:])


def test_a_short_cycle_is_continued():
    assert NgramIndex().following([7, 1, 2, 1, 2, 1], 5) == [2, 1, 2, 1, 2]


def test_nothing_is_guessed_without_a_match():
    index, tokens = NgramIndex(), []
    for token in random.Random(0).sample(range(150_000), 5000):  # the table grows, and collides
        assert index.following(tokens, 3) == []
        tokens.append(token)


def simulate(policy, rate, cost, batch=1, steps=2000):
    """The lengths that it chose, and its speed over that of plain steps. A draft token is right at
    this `rate`, and adds `cost` to a step of 1."""
    rng, chosen, tokens, seconds = random.Random(0), Counter(), 0, 0
    for _ in range(steps):
        length = policy.choose([5] * batch)
        for _ in range(batch):
            accepted = next((n for n in range(length) if rng.random() >= rate), length)
            policy.record_acceptance(length, accepted)
            tokens += 1 + accepted
        policy.record_step(batch, length, 1 + cost * length)
        seconds += 1 + cost * length
        chosen[length] += 1
    return chosen, tokens / batch / seconds


@pytest.mark.parametrize("rate", [0, 0.3, 0.6, 0.85, 1])
@pytest.mark.parametrize("cost", [0.05, 0.25, 0.7])
def test_auto_comes_near_the_best_fixed_length(rate, cost):
    best = max(sum(rate**k for k in range(n + 1)) / (1 + cost * n) for n in (0, 1, 2, 3, 5))
    assert simulate(DraftLength(), rate, cost, batch=4)[1] > 0.95 * best


def test_auto_takes_up_drafts_again_when_they_begin_to_be_right():
    policy = DraftLength()
    assert simulate(policy, 0, 0.25)[0][0] > 1900
    assert simulate(policy, 0.9, 0.25)[1] > 1.5


def test_a_large_batch_gets_few_drafts_or_none():
    assert max(simulate(DraftLength(), 1, 0.01, batch=80, steps=400)[0]) == 2
    assert max(simulate(DraftLength(), 1, 0.01, batch=129, steps=400)[0]) == 0
