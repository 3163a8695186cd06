"""A step never reads the device."""

import copy

import numpy as np
import pytest
import torch

from disagg.engine.plan import Draw, Scoring, Work
from disagg.engine.request import LogitBias, PromptLogprobArrays, SamplingParams
from disagg.engine.runner.model_runner import ModelRunner
from tests.oracle.tiny_models import prompt
from tests.support.engines import make_engine

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("family", ["glm5_next", "kimi_linear", "glm_moe_dsa", "qwen3"]),
]


@pytest.fixture
def runner(checkpoint, family):
    runner = make_engine(checkpoint(family), device="cuda", dtype="bfloat16").runner
    runner.run([Work(prompt(40), 0, [0, 1, 2], 0, False, None)])
    runner.run([Work(prompt(20), 0, [3, 4, 5], 1, False, None)])
    return runner


def test_a_mixed_step_does_not_wait_for_the_device(runner):
    sampling = SamplingParams(temperature=1, top_p=0.9, top_k=9, repetition_penalty=1.2)
    sampling = sampling._replace(logit_bias=LogitBias(np.array([9]), np.ones(1, np.float32)))
    scoring = Scoring(prompt(25)[1:], PromptLogprobArrays.blank(24, 2))
    draw = Draw(sampling, 0, logprobs=3, history=[1, 2], mask=b"\x0f")
    plan = [
        Work([5], 40, [0, 1, 2], 0, True, draw),
        Work(prompt(25), 20, [3, 4, 5], 1, False, draw, scoring=scoring),
    ]
    torch.cuda.set_sync_debug_mode("error")
    try:
        samples = runner.launch(plan)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(token.id < 4 for token in samples.read())


def test_enforce_eager_captures_no_graph(runner, checkpoint, family):
    eager = make_engine(checkpoint(family), device="cuda", dtype="bfloat16", enforce_eager=True)
    assert runner.forward_pass._graphs and not eager.runner.forward_pass._graphs


def test_a_replayed_step_equals_a_launched_one(runner):
    """Three requests, so the graph for four has a row of padding."""
    runner.run([Work(prompt(7), 0, [6], 2, False, None)])
    draw = Draw(SamplingParams(), 0, logprobs=5)
    where = [(40, [0, 1, 2], 0), (7, [6], 2), (20, [3, 4, 5], 1)]
    plan = [Work([5], *place, True, draw) for place in where]
    eager = ModelRunner(runner.model, copy.deepcopy(runner.cache))
    torch.cuda.set_sync_debug_mode("error")
    try:
        launched = runner.launch(plan)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for replayed, expected in zip(launched.read(), eager.run(plan), strict=True):
        assert replayed.top_logprobs == pytest.approx(expected.top_logprobs, abs=0.05)
