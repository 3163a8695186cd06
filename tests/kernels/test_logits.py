"""The sampler's kernels before and after the draw."""

import math
import random

import pytest
import torch

from disagg_kernels.batch import upload
from disagg_kernels.sampling import (
    BARRED,
    IN_OUTPUT,
    IN_PROMPT,
    STOPS,
    Option,
    SlotTables,
    accept_drafts,
    adjust_logits,
    record_tokens,
)


def sent(options, device):
    return upload([Option.pack(options)], device)[0]


def expected_score(logit, bias, mark, option):
    score = BARRED if option.bars_stops and mark & STOPS else logit + bias
    count = mark // IN_OUTPUT
    if count or mark & IN_PROMPT:
        score = score / option.repetition if score > 0 else score * option.repetition
    return max(score - option.presence * (count > 0) - option.frequency * count, BARRED)


@pytest.mark.parametrize(("vocabulary", "most"), [(37, 30), (4500, 2100)])
def test_biases_come_before_penalties(kernels, device, vocabulary, most):
    rng, penalties = random.Random(0), dict(repetition=1.5, presence=0.25, frequency=-0.5)
    options = [
        Option(),
        Option(1, most),
        Option(0, 3, bars_stops=True),
        Option(1, most, bars_stops=True, **penalties),
        *(Option(0, **{name: value}) for name, value in penalties.items()),
    ]
    logits, marks = torch.randn(len(options), vocabulary), torch.randint(16, (2, vocabulary)).int()
    ids = torch.tensor([rng.sample(range(vocabulary), most) for _ in marks]).int()
    values = torch.randn(2, most) * 3
    tables = SlotTables(marks.to(device), torch.stack([ids, values.view(ids.dtype)], 2).to(device))
    scores = kernels.bind(adjust_logits)(logits.to(device), sent(options, device), tables)
    for row, given, option in zip(scores.tolist(), logits.tolist(), options, strict=True):
        listed = (column[option.slot, : option.biases].tolist() for column in (ids, values))
        biases, own = dict(zip(*listed, strict=True)), marks[option.slot].tolist()
        expected = [
            expected_score(x, biases.get(n, 0), own[n], option) for n, x in enumerate(given)
        ]
        assert row == pytest.approx(expected, rel=1e-5, abs=1e-5)


def recorded(kernels, logits, ids, options, most, marks=None):
    device = logits.device
    marks = torch.zeros(1, logits.shape[1], device=device).int() if marks is None else marks
    arguments = logits, torch.tensor(ids, device=device), sent(options, device), marks, most
    listed, logprobs = kernels.bind(record_tokens)(*arguments).cpu().unbind(2)
    return listed.T, logprobs.view(torch.float32).T


@pytest.mark.parametrize("vocabulary", [37, 9001])
def test_log_probabilities_and_alternatives(kernels, device, vocabulary):
    wanted, ids = (0, 1, 37, 6), [5, vocabulary - 1, 0, 9]
    logits = torch.randn(len(ids), vocabulary) * 4 + 300
    logits[3] = logits[3].round()  # many ties, within slices and between them
    options = [Option(alternatives=n) for n in wanted]
    listed, logprobs = recorded(kernels, logits.to(device), ids, options, 37)
    assert listed[:, 0].tolist() == ids
    for row, (n, exact) in enumerate(zip(wanted, logits.double().log_softmax(1), strict=True)):
        own, values = listed[row, : 1 + n].long(), logprobs[row, : 1 + n].tolist()
        assert values == pytest.approx(exact[own].tolist(), abs=1e-5)
        assert exact[own[1:]].equal(exact.topk(n).values) and len(own[1:].unique()) == n


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy
def test_a_row_with_a_logit_that_is_not_finite_has_no_log_probability(kernels, device):
    logits = torch.randn(5, 4500)
    logits[0, 4499], logits[1, 2100], logits[2, 7], logits[3] = (
        math.nan,
        math.inf,
        -math.inf,
        math.nan,
    )
    _, logprobs = recorded(kernels, logits.to(device), [1] * 5, [Option(alternatives=2)] * 5, 2)
    assert logprobs[:, 0].isnan().tolist() == [True] * 4 + [False]


def test_only_a_row_with_penalties_counts_its_token(kernels, device):
    options = [Option(0), Option(1, repetition=1.1), Option(2, 1, True), Option(3, frequency=1)]
    marks = torch.full((4, 37), IN_PROMPT + IN_OUTPUT, dtype=torch.int32, device=device)
    expected = marks.clone()
    expected[1, 6] = expected[3, 8] = IN_PROMPT + 2 * IN_OUTPUT
    recorded(kernels, torch.randn(4, 37, device=device), [5, 6, 7, 8], options, 0, marks)
    assert marks.equal(expected)


def test_a_draft_token_is_accepted_until_one_is_wrong_unread_or_not_finite(kernels, device):
    given = torch.tensor([[1, 2, 3, 4]] * 6)
    ids, logprobs = torch.tensor([[2, 3, 4, 9]] * 6).int(), torch.zeros(6, 4)
    ids[1, 0], ids[2, 1], logprobs[3, 3], logprobs[4, 1] = 7, 7, math.nan, -math.inf
    options = [Option(unread=row == 5 * 4 + 2) for row in range(24)]
    drawn = torch.stack([ids, logprobs.view(ids.dtype)], 2).view(24, 2)
    kept = torch.zeros(6, dtype=torch.int32, device=device)
    kernels.bind(accept_drafts)(given.to(device), drawn.to(device), sent(options, device), kept)
    assert kept.tolist() == [4, 1, 2, 3, 1, 2]
