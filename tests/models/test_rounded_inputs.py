"""A model whose kernels round their outputs to fp8 equals one whose products do so themselves."""

import pytest
import torch

from disagg.kv_cache.pools import CachePools
from disagg.models.loader import load_model
from disagg_kernels import rounding
from disagg_kernels.backends import Kernels, obstacle
from disagg_kernels.batch import Batch, Span
from disagg_kernels.quantized import hopper
from tests.oracle import make_slice

CUDA = torch.device("cuda")
SMALL = dict(num_hidden_layers=4, vocab_size=1024, intermediate_size=512, first_k_dense_replace=3)


def hidden_states(model):
    """Of a mixed step: a decode, a chunk with a history, and a fresh prompt."""
    cache = CachePools(model.cache_layout(64), 40, 3, CUDA)
    pages = [range(first, first + 12) for first in (0, 12, 24)]
    first = [Span(0, 9, pages[0], 0), Span(0, 100, pages[1], 1)]
    mixed = [Span(9, 1, pages[0], 0, True), Span(100, 601, pages[1], 1), Span(0, 70, pages[2], 2)]
    for spans in (first, mixed):
        ids = torch.arange(sum(span.length for span in spans), device=CUDA)
        hidden = model.forward(ids, model.begin(Batch.build(spans, 64, CUDA), cache))
    return hidden.float()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "scales"),
    [*((f"{model}-slice", "block") for model in ("dsa", "glm", "kimi")), ("kimi-slice", "channel")],
)
@torch.inference_mode()
def test_a_mixed_step(name, scales, tmp_path, monkeypatch):
    if reason := obstacle("hopper", CUDA):
        pytest.skip(reason)
    make_slice.make(name, tmp_path, fp8=scales, moe_intermediate_size=128, **SMALL)
    model = load_model(tmp_path, CUDA, torch.bfloat16, Kernels(CUDA)).model
    passes, round_apart = [], hopper.rounded
    monkeypatch.setattr(hopper, "rounded", lambda *given: passes.append(1) or round_apart(*given))
    fused = hidden_states(model)
    assert not passes
    monkeypatch.setattr(rounding, "FEW_TOKENS", 10**9)
    apart = hidden_states(model)
    assert passes
    # Ties round either way, and later roundings then differ too. A wrong scale is off by far more.
    errors = (fused - apart).norm(dim=1) / apart.norm(dim=1)
    assert errors.mean() < 0.1 and errors.max() < 0.3
