"""The reference of `disagg verify`, which runs transformers a layer at a time."""

import gc
import weakref

import numpy as np
import pytest
import torch

from disagg.verify.reference import Reference
from disagg.verify.reference_weights import Files
from disagg.verify.rounding import Rounding
from tests.oracle import quantized_models, tiny_models
from tests.oracle.tiny_models import ALL_FAMILIES, prompt

CPU, TOKENS, IDS = torch.device("cpu"), prompt(40), np.arange(32).reshape(8, 4)


def streamed(folder, rounding=None):
    reference = Reference(Files(folder), [TOKENS], CPU, torch.float32, rounding or Rounding())
    assert len(list(reference.layers(traced=False))) >= 4
    return reference.logprobs([IDS])


def whole(folder):
    every = tiny_models.logprobs(tiny_models.load(folder), TOKENS[:-7], [*TOKENS[-7:], 0])
    return np.take_along_axis(every.numpy(), IDS, 1)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_it_is_the_model_that_transformers_loads_whole(checkpoint, family):
    (exact,) = streamed(checkpoint(family))
    np.testing.assert_allclose(exact, whole(checkpoint(family)), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("glm5_next", "small-block"), ("kimi_linear", "mxfp4"), ("qwen3", "tensor")],
)
def test_a_quantized_checkpoint_is_scored_dequantized(checkpoint, tmp_path, family, scheme):
    folder, twin = quantized_models.make(checkpoint(family), tmp_path, scheme)
    np.testing.assert_allclose(streamed(folder)[0], whole(twin), atol=1e-4)


@pytest.mark.parametrize("rounded", Rounding._fields)
def test_each_rounding_reaches_only_the_second_model(checkpoint, tmp_path, rounded):
    folder = twin = checkpoint("qwen3_moe")
    if rounded == "inputs":
        folder, twin = quantized_models.make(folder, tmp_path, "channel")
    exact, alike = streamed(folder, Rounding(**{rounded: True}))
    np.testing.assert_allclose(exact, whole(twin), atol=1e-4)
    assert 0.01 < np.abs(alike - exact).mean() < 0.3


def test_a_layer_is_freed_before_the_next_is_read(checkpoint, monkeypatch):
    files, alive, read = Files(checkpoint("deepseek_v3")), [], Files.module
    reference = Reference(files, [TOKENS], CPU, torch.bfloat16, Rounding(cache=True))

    def watched(self, name, device):
        assert not any(tensor() is not None for tensor in alive)
        tensors = read(self, name, device)
        alive.extend(map(weakref.ref, tensors.values()))
        return tensors

    monkeypatch.setattr(Files, "module", watched)
    gc.disable()  # a GPU's memory cannot wait for a collection
    try:
        assert len(list(reference.layers())) == 4 and len(alive) > 100
    finally:
        gc.enable()
