"""What Qwen's hybrids and Ling-3.0 add: their stored forms, layouts, MTP layers and refusals."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks import make_checkpoint
from disagg.common import hub
from disagg.common.errors import ModelError
from disagg.models.footprint import outline_model
from disagg.models.layers import mlp, token_split
from tests.engine.test_speculation import assert_drafts_match, oracle_of
from tests.kv_transfer.test_layouts import D2E, D2T2, P2, T2, T4, check, layouts, oracle
from tests.oracle.tiny_models import prompt
from tests.support.engines import make_engine
from tests.support.fleet import local_fleet, on_a_loop
from tests.support.ranks import score
from tests.support.verifying import verify


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5", "bailing_hybrid"])
def test_the_draft_layer_matches_an_uncached_forward(drafting, family, device):
    engine = make_engine(drafting(family), speculative_tokens=3, chunk_size=15, device=device.type)
    engine.runner.forward_pass._graphs.clear()  # which would hide the logits
    assert_drafts_match(engine, oracle_of(drafting(family)))


def test_a_draft_layer_that_is_not_asked_for_is_skipped(drafting):
    folder = drafting("qwen3_next")
    with_it, without = (score(x, prompt(9)).logprobs for x in (folder, folder / "plain"))
    assert np.array_equal(with_it, without)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "prefill", "decode", "drafts"),
    [
        ("qwen3_next", T4, D2E, 0),  # more ranks than key heads
        ("qwen3_next", D2T2, P2, 2),
        ("qwen3_5_moe", P2, T4, 0),
        ("bailing_hybrid", T2, D2E, 0),
        ("bailing_hybrid", P2, D2T2, 2),
    ],
    ids=str,
)
@on_a_loop
async def test_between_layouts(checkpoint, drafting, monkeypatch, family, prefill, decode, drafts):
    monkeypatch.setattr(token_split, "LEAST_TOKENS", 10)
    monkeypatch.setattr(mlp, "SLAB_TOKENS", 30)
    folder = drafting(family) if drafts else checkpoint(family)
    model = oracle(folder / "plain" if drafts else folder)
    settings = layouts(prefill, decode) | dict(chunk_size=19, speculative_tokens=drafts)
    async with local_fleet(folder, **settings) as fleet:
        first = await check(fleet, prompt(39), model)
        follow_up = await check(fleet, prompt(39) + first.token_ids + prompt(3), model)
    assert first.usage.transferred_tokens == 39 and follow_up.usage.cached_tokens >= 32


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_experts_may_be_stored_fused_or_one_by_one(checkpoint, tmp_path, quantization):
    source = checkpoint("qwen3_next")
    tensors = {k: v.clone() for k, v in load_file(source / "model.safetensors").items()}
    for at in (f"model.layers.{layer}.mlp.experts." for layer in (0, 2, 3)):
        gate, up, down = (
            torch.stack([tensors.pop(f"{at}{e}.{kind}_proj.weight") for e in range(8)])
            for kind in ("gate", "up", "down")
        )
        tensors |= {at + "gate_up_proj": torch.cat([gate, up], 1), at + "down_proj": down}
    fused = shutil.copytree(source, tmp_path / "fused")
    save_file(tensors, fused / "model.safetensors")
    ours, expected = (score(x, prompt(9), quantization=quantization) for x in (fused, source))
    assert np.array_equal(ours.logprobs, expected.logprobs)
    assert quantization or all(check.passed for check in verify(fused))


SMALL = dict(vocab_size=256, hidden_size=64, intermediate_size=32, num_hidden_layers=4)


@pytest.mark.parametrize(
    ("name", "family", "changes"),
    [
        ("ling-tiny", "bailing_hybrid", dict(num_experts=32, moe_intermediate_size=8, head_dim=16)),
        ("qwen-27b", "qwen3_5", dict(linear_key_head_dim=8, linear_value_head_dim=8, head_dim=32)),
    ],
)
def test_the_benchmarks_checkpoints_verify(checkpoint, tmp_path, name, family, changes):
    checkpoint(family)  # skips, if transformers lacks it
    make_checkpoint.write(name, tmp_path, **SMALL | changes)
    assert [str(check) for check in verify(tmp_path) if not check.passed] == []


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("qwen3_next", dict(linear_value_head_dim=8), "linear_value_head_dim = 8 is not impl"),
        ("qwen3_next", dict(linear_num_key_heads=3), "must divide the 4 value heads"),
        ("qwen3_next", dict(output_gate_type="sigmoid"), "output_gate_type"),
        ("qwen3_next", dict(rope_parameters=None, partial_rotary_factor=0.3), "an even number"),
        ("qwen3_moe", dict(mlp_only_layers=3), "must be a list"),
        ("bailing_hybrid", dict(use_kda_lora=True), "use_kda_lora = True is not implemented"),
        ("bailing_hybrid", dict(expert_swiglu_limit_list=[1]), "for each of 4 layers"),
        ("bailing_hybrid", dict(layer_types=None, layer_group_size=3), "must divide the 4 layers"),
        ("bailing_hybrid", dict(kda_lower_bound=5), "must be negative"),
    ],
)
def test_what_is_not_implemented_is_named(checkpoint, family, changes, named):
    with pytest.raises(ModelError, match=named):
        outline_model(hub.config_in(checkpoint(family)) | changes, torch.float32)
