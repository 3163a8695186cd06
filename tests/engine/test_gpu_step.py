"""A step never reads the device."""

import pytest
import torch

from disagg.engine.plan import Draw, Work
from disagg.engine.request import SamplingParams
from disagg_kernels.batch import PADDING, Batch, Span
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
    draw = Draw(sampling, 0, logprobs=3, history=[1, 2], mask=b"\x0f")
    plan = [
        Work([5], 40, [0, 1, 2], 0, True, draw),
        Work(prompt(25), 20, [3, 4, 5], 1, False, draw),
    ]
    torch.cuda.set_sync_debug_mode("error")
    try:
        samples = runner.launch(plan)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(token.id < 4 for token in samples.read([draw, draw]))


@torch.inference_mode()
def test_a_captured_decode_step_replays_on_another_request(runner):
    model, cache = runner.model, runner.cache
    ids = torch.tensor([7, 0], device="cuda")
    captured = Batch.build([Span(20, 1, [3, 4, 5], 1, True), PADDING], 16, model.device)
    other = Batch.build([Span(40, 1, [0, 1, 2], 0, True), PADDING], 16, model.device)
    before = [tensor.clone() for tensor in cache.tensors]
    expected = model.forward(ids, other, cache)[0]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = model.forward(ids, captured, cache)
    for tensor, saved in zip(cache.tensors, before, strict=True):
        tensor.copy_(saved)
    captured.positions.untyped_storage().copy_(other.positions.untyped_storage())
    graph.replay()
    assert torch.equal(result[0], expected)
