"""Kimi-K2, and Kimi-K2.5's text model: DeepSeek-V3's layers under other names."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from disagg.gateway.chat import formats
from tests.oracle import tiny_models
from tests.oracle.tiny_models import assert_matches, prompt
from tests.support.engines import make_engine, request, run
from tests.support.verifying import verify

# As released: one group of experts, and for K2 a YaRN ramp with no width.
YARN = tiny_models.FAMILIES["deepseek_v3"]["rope_parameters"]
K2 = dict(n_group=1, topk_group=1, rope_parameters=YARN | dict(beta_fast=1.0))
VISION = dict(num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2)


def make_k2(source, folder):
    shutil.copytree(source, folder)
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "kimi_k2"}))
    return tiny_models.load(source)


def make_k25(source, folder):
    text = json.loads((source / "config.json").read_text())
    config = transformers.Kimi_K25Config(
        text_config=text, vision_config=VISION, projection_hidden_size=16, tie_word_embeddings=False
    )
    model = transformers.Kimi_K25ForConditionalGeneration(config).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            tensor.copy_(tiny_models.draw(name, tensor.shape, 0))
    model.save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text())
    saved["text_config"] |= dict(model_type="kimi_k2", top_k=50, torchscript=False, pruned_heads={})
    (folder / "config.json").write_text(json.dumps(saved))
    # save_pretrained renames the text's layers as it does the vision tower's; the release does not.
    tensors = {
        name.removeprefix("model.").replace("model.blocks.", "model.layers."): tensor.clone()
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    roots = {name.split(".")[0] for name in tensors}
    assert roots == {"language_model", "vision_tower", "mm_projector"}
    return model


@pytest.mark.parametrize("make", [make_k2, make_k25])
def test_against_transformers(checkpoint, tmp_path, caplog, make):
    oracle = make(checkpoint("deepseek_v3", **K2), folder := tmp_path / "kimi")
    prompts = [prompt(70), prompt(3)]
    outputs = run(make_engine(folder, chunk_size=20), [request(p, 6) for p in prompts], stagger=1)
    for tokens, output in zip(prompts, outputs, strict=True):
        assert_matches(oracle, tokens, output)
    assert all(check.passed for check in verify(folder))
    assert "does not know" not in caplog.text
    family = json.loads((folder / "config.json").read_text())["model_type"]
    assert formats.format_for(family, "") is formats.KIMI_K2
