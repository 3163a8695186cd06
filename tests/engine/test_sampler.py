import numpy as np
import pytest
import torch
from transformers.generation import logits_process as hf

from disagg.engine.plan import Draw
from disagg.engine.request import LogitBias, SamplingParams
from disagg.engine.sampling.sampler import Sampler
from disagg.models.sampling import SamplingKernels
from disagg_kernels.backends import Kernels

VOCAB = 24


@pytest.fixture
def logits(device):
    return torch.randn(1, VOCAB, device=device) * 1.5


def make_sampler(slots, device):
    return Sampler(slots, VOCAB, device, SamplingKernels(Kernels(device).bind, VOCAB))


def sample(logits, draws, sampler=None):
    sampler = sampler or make_sampler(len(draws), logits.device)
    samples = sampler.sample(logits.expand(len(draws), -1), draws, range(len(draws)))
    return samples._replace(table=samples.table.cpu()).to_host(draws).read()


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        (dict(), []),
        (dict(top_k=5), [hf.TopKLogitsWarper(5)]),
        (dict(top_k=4_000_000_000), []),
        (dict(top_p=0.7), [hf.TopPLogitsWarper(0.7)]),
        (dict(top_p=1e-9), [hf.TopKLogitsWarper(1)]),
        (dict(min_p=0.2), [hf.MinPLogitsWarper(0.2)]),
        (dict(top_k=8, top_p=0.8, min_p=0.05),
         [hf.TopKLogitsWarper(8), hf.TopPLogitsWarper(0.8), hf.MinPLogitsWarper(0.05)]),
    ],
)  # fmt: skip
@pytest.mark.parametrize("varied", ["seed", "number"])
def test_draws_follow_transformers_distribution(logits, settings, warpers, varied):
    count, params = 6000, SamplingParams(temperature=1.7, **settings)
    expected = hf.LogitsProcessorList(warpers)(None, logits.cpu() / 1.7).softmax(-1)[0]
    draws = [
        Draw(params._replace(seed=2**64 - 1 - n), 0) if varied == "seed" else Draw(params, n)
        for n in range(count)
    ]
    seen = torch.tensor([token.id for token in sample(logits, draws)]).bincount(minlength=VOCAB)
    sigma = (count * expected * (1 - expected)).sqrt()
    assert ((seen - count * expected).abs() <= 4.5 * sigma + (expected > 0)).all()


def test_a_draw_does_not_depend_on_its_batch(logits):
    draws = [Draw(SamplingParams(temperature=2, seed=7), n) for n in range(20)]
    others = [Draw(SamplingParams(), 0), Draw(SamplingParams(1, top_k=2, top_p=0.5), 3)]
    assert [sample(logits, [draw])[0] for draw in draws] == sample(logits, others + draws)[2:]


def test_penalties_count_the_output_and_repetition_the_prompt_too(logits):
    params = SamplingParams(repetition_penalty=1.4, presence_penalty=0.3, frequency_penalty=0.4)
    sampler, prompt = make_sampler(1, logits.device), logits[0].topk(2).indices.tolist()
    output = [prompt[0], 5, 5]
    for step in range(40):
        history = prompt + output
        scores = hf.RepetitionPenaltyLogitsProcessor(1.4)(torch.tensor([history]), logits.cpu())[0]
        counts = torch.tensor(output).bincount(minlength=VOCAB)
        draw = Draw(params, len(output), history=None if step else history)
        output.append(sample(logits, [draw], sampler)[0].id)
        assert output[-1] == (scores - 0.3 * (counts > 0) - 0.4 * counts).argmax()


def test_logprobs_are_the_models_own(logits):
    params = SamplingParams(temperature=0.3, top_k=2, repetition_penalty=5)
    draws = [Draw(params, 0, n, history=[int(logits.argmax())]) for n in (3, 0, None)]
    three, none, unasked = sample(logits, draws)
    expected = logits[0].log_softmax(0)
    assert three.logprob == pytest.approx(float(expected[three.id]), abs=1e-6)
    assert list(three.top_ids) == expected.topk(3).indices.tolist()
    assert three.top_logprobs == pytest.approx(expected.topk(3).values.tolist(), abs=1e-6)
    assert none.logprob is not None and none.top_ids == () and unasked.logprob is None


def test_a_mask_binds_its_own_request_only(logits):
    mask = (1 << 3 | 1 << 17).to_bytes(3, "little")
    draws = [Draw(SamplingParams(temperature=50), n, mask=mask) for n in range(40)]
    *masked, free = sample(logits, [*draws, Draw(SamplingParams(), 0)])
    assert {token.id for token in masked} == {3, 17} and free.id == logits.argmax()


def test_top_k_counts_only_the_tokens_that_a_mask_allows(logits):
    best, second, third, fourth = logits[0].topk(4).indices.tolist()
    mask = ((1 << VOCAB) - 1 ^ 1 << best ^ 1 << third).to_bytes(3, "little")
    params = SamplingParams(temperature=50, top_k=2)
    tokens = sample(logits, [Draw(params, n, mask=mask if n % 2 else None) for n in range(80)])
    assert {token.id for token in tokens[::2]} == {best, second}
    assert {token.id for token in tokens[1::2]} == {second, fourth}


def test_a_bias_moves_its_own_draw_and_no_log_probability(logits):
    best, second = logits.flatten().topk(2).indices.tolist()

    def biased(token, value):
        bias = LogitBias(np.array([token]), np.array([value], np.float32))
        return Draw(SamplingParams(logit_bias=bias), 0, logprobs=0)

    draws = [biased(best, -100), Draw(SamplingParams(), 0), biased(7, 100)]
    banned, free, forced = sample(logits, draws)
    assert (banned.id, free.id, forced.id) == (second, best, 7)
    assert forced.logprob == pytest.approx(float(logits.flatten().log_softmax(0)[7]), abs=1e-5)


def test_each_request_in_a_slot_bars_its_own_stop_tokens(logits):
    sampler, (best, second) = make_sampler(1, logits.device), logits[0].topk(2).indices.tolist()
    for stop, expected in ((best, second), (second, best), (best, second)):
        params = SamplingParams(min_tokens=2, barred_stops=np.array([stop]))
        drawn = [sample(logits, [Draw(params, number)], sampler)[0].id for number in range(3)]
        assert drawn == [expected, expected, best]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_non_finite_logits_fail_their_own_row(logits, bad):
    both = logits.repeat(2, 1)
    both[0, 4] = bad
    draws = [Draw(SamplingParams(1, top_p=0.5, presence_penalty=1), 0, 2, history=[1])] * 2
    assert [token is None for token in sample(both, draws)] == [True, False]
