import numpy as np
import pytest
import torch

from disagg.engine.request import PromptLogprobArrays
from disagg.engine.sampling import prompt_logprobs
from disagg.worker.jobs import prompt_logprobs_of
from tests.oracle import tiny_models
from tests.oracle.tiny_models import prompt
from tests.support.engines import ids, keep_device_busy, make_engine, request, run


def scored(tokens, alternatives=3):
    return request(
        tokens, 2, prompt_logprobs=PromptLogprobArrays.blank(len(tokens) - 1, alternatives)
    )


def assert_scores_match(folder, scored):
    tokens, scores = scored.tokens[: scored.prompt_length], scored.prompt_logprobs
    with torch.inference_mode():
        logits = tiny_models.load(folder)(torch.tensor([tokens]), use_cache=False).logits
    expected = logits[0, :-1].log_softmax(-1).numpy()
    top = np.take_along_axis(expected, scores.top_ids, 1)
    assert scores.logprobs == pytest.approx(expected[range(len(expected)), tokens[1:]], abs=1e-3)
    assert scores.top_logprobs == pytest.approx(top, abs=1e-3)
    assert top == pytest.approx(-np.sort(-expected)[:, : top.shape[1]], abs=1e-3)


@pytest.mark.parametrize("family", ["glm5_next", "qwen3"])
def test_scores_are_transformers_in_chunks_and_slabs_and_with_the_prompt_cached(
    checkpoint, family, device, monkeypatch
):
    monkeypatch.setattr(prompt_logprobs, "SLAB_ROWS", 7)
    engine = make_engine(checkpoint(family), chunk_size=23, device=device.type)
    keep_device_busy(engine)
    (plain,) = run(engine, [request(prompt(70), 2)])
    requests = [scored(prompt(70)), scored(prompt(24, seed=1), 0), scored(prompt(1))]
    outputs = run(engine, [request(prompt(5), 12), *requests])
    assert ids(outputs[1]) == ids(plain)
    for each in requests:
        assert_scores_match(checkpoint(family), each)


def test_a_prompt_that_is_preempted_halfway_is_scored_whole(checkpoint, device):
    folder = checkpoint("qwen3")
    engine = make_engine(folder, chunk_size=8, cache_tokens=80, device=device.type)
    run(engine, [request(prompt(13), 20), victim := scored(prompt(60, seed=1))])
    assert engine.scheduler.preemptions
    assert_scores_match(folder, victim)


@pytest.mark.parametrize(("rows", "alternatives"), [(0, 2), (5, 0), (4097, 3)])
def test_a_message_has_every_score_in_order(rows, alternatives):
    scores = PromptLogprobArrays.blank(rows, alternatives)
    for column in scores:
        column.flat = range(column.size)
    message = prompt_logprobs_of(scores)
    assert message.logprobs == list(range(rows))
    assert message.top_ids == list(message.top_logprobs) == list(range(rows * alternatives))
