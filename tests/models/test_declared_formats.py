"""Formats as their tools declare them: they load, and a dry run sizes them as they load."""

import json
import os
from pathlib import Path

import pytest
import torch

from disagg.common import hub
from disagg.common.errors import ModelError
from disagg.models.footprint import held_bytes, outline_model
from disagg.models.layers import embedding
from disagg.verify.reference_config import empty_decoder, transformers_lacks
from tests.models.test_quantization import check, load
from tests.oracle import quantized_models


def quark(dtype="fp8_e4m3", **weight):
    return dict(weight=dict(dtype=dtype, **weight), bias=None)


def by_quark(everywhere, **others):
    return dict(quant_method="quark", global_quant_config=everywhere, **others)


MXFP4 = quark("fp4", qscheme="per_group", group_size=32, scale_format="e8m0")
BLOCKS = quark(qscheme="per_block", block_size=[16, 16])
CHANNELS, TENSOR = quark(qscheme="per_channel", ch_axis=0), quark(qscheme="per_tensor")
MLP = [f"model.language_model.layers.{n}.mlp.{x}_proj" for n in range(4) for x in ("up", "gate")]
QKV = [f"model.language_model.layers.{n}.linear_attn.in_proj_qkv" for n in (0, 2)]
MIXED = {name: dict(quant_algo="W4A16_NVFP4", group_size=16) for name in [*MLP, "lm_head"]}
MIXED |= {name: dict(quant_algo="FP8") for name in QKV}
CASES = {
    "quark mxfp4 and blocks": (
        "deepseek_v3",
        {r"experts\.": "mxfp4", r"0\.mlp\.": "small-block", "o_proj": "channel"},
        by_quark(
            MXFP4,
            layer_quant_config={"*.0.mlp.*": BLOCKS, "*o_proj": CHANNELS},
            exclude=["lm_head", r"re:.*\.(q_[ab]|kv_[ab])_proj"],
        ),
    ),
    "quark by type": (
        "llama",
        {"_proj": "tensor"},
        by_quark(MXFP4, layer_type_quant_config=dict(Linear=TENSOR), exclude=["lm_head"]),
    ),
    "fp8 with mxfp4 experts": (
        "bailing_hybrid",
        {r"\.experts\.": "mxfp4", "_proj|dense": "small-block"},
        quantized_models.blocks(16) | dict(routed_experts_quant_method="mxfp4"),
    ),
    "modelopt in its own file": (
        "llama",
        {r"\.mlp\.": "nvfp4"},
        dict(quant_algo="NVFP4", group_size=16, exclude_modules=["lm_head", "*.self_attn*"]),
    ),
    "modelopt mixed": (
        "qwen3_5",
        {r"layers.*(up|gate)_proj|lm_head": "nvfp4", "in_proj_qkv": "tensor"},
        dict(quant_algo="MIXED_PRECISION", quantized_layers=MIXED, exclude_modules=["mtp*"]),
    ),
}


def declare(folder, declared, **others):
    config = hub.read_json(folder / "config.json", optional=True) | others
    if "quant_algo" in declared:
        (folder / "hf_quant_config.json").write_text(json.dumps(dict(quantization=declared)))
    elif declared:
        config["quantization_config"] = declared
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(("family", "schemes", "declared"), CASES.values(), ids=CASES)
def test_it_loads_and_is_sized(checkpoint, tmp_path, monkeypatch, family, schemes, declared):
    monkeypatch.setattr(embedding, "QUANTIZED_ROWS", 96)
    folder, twin = quantized_models.make_mixed(checkpoint(family), tmp_path, schemes)
    declare(folder, declared)
    check(folder, twin)
    outlined, plain = (
        outline_model(hub.read_config(str(x)), torch.float32) for x in (folder, twin)
    )
    assert held_bytes(outlined) == held_bytes(load(folder).model) < 0.8 * held_bytes(plain)


@pytest.mark.parametrize(
    ("declared", "others", "named"),
    [
        (by_quark(quark("int4")), {}, "global_quant_config.weight.dtype = 'int4'"),
        (by_quark(quark("fp4", qscheme="per_group", group_size=16)), {}, "group_size = 16"),
        (by_quark(quark(qscheme="per_group")), {}, "qscheme = 'per_group'"),
        (by_quark(TENSOR, algo_config=[dict(name="rotation")]), {}, "algo_config"),
        (by_quark(TENSOR, export=dict(weight_format="fake_quantized")), {}, "fake_quantized"),
        (dict(quant_algo="INT4_AWQ"), {}, "quant_algo = 'INT4_AWQ'"),
        (dict(quant_algo="NVFP4", group_size=32), {}, "group_size = 32"),
        (dict(quant_algo="MIXED_PRECISION"), {}, "quantized_layers"),
        (dict(quant_algo="MIXED_PRECISION", quantized_layers=dict(x={})), {}, "x.quant_algo"),
        (dict(quant_method="compressed-tensors", format="pack-quantized"), {}, "config_groups"),
        ({}, dict(quantization=dict(bits=4)), "quantization = {'bits': 4} is not implemented"),
    ],
)
def test_a_dry_run_refuses_what_it_cannot_size(tmp_path, declared, others, named):
    declare(tmp_path, declared, model_type="llama", **others)
    with pytest.raises(ModelError, match=named):
        outline_model(hub.read_config(str(tmp_path)), torch.bfloat16)


def test_a_hub_model_is_asked_for_its_other_declarations(tmp_path, monkeypatch):
    from huggingface_hub.errors import EntryNotFoundError

    def download(model, name, **_):
        if not (tmp_path / name).exists():
            raise EntryNotFoundError(name)
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    declare(tmp_path, {}, model_type="llama")
    assert hub.read_config("some/model") == dict(model_type="llama")
    (tmp_path / "quantize_config.json").write_text('{"bits": 4}')
    assert hub.read_config("some/model")["quantization_config"]["quant_method"] == "gptq"
    declare(tmp_path, dict(quant_algo="FP8"))
    assert hub.read_config("some/model")["quantization_config"]["quant_algo"] == "FP8"


RELEASED = sorted(Path(root).rglob("config.json")) if (root := os.environ.get("CONFIGS")) else []


@pytest.mark.skipif(not RELEASED, reason="CONFIGS names no folder of publishers' configs")
@pytest.mark.parametrize("file", RELEASED or [Path()], ids=lambda file: file.parent.name)
def test_a_released_config_builds_with_no_warning_and_has_a_reference(file, caplog):
    """Those files are not ours to ship."""
    document = hub.config_in(file.parent)
    if document["model_type"] == "deepseek_v4":
        pytest.skip("this family is not implemented")
    model = outline_model(document, torch.bfloat16)
    assert not caplog.text
    if not transformers_lacks(document):
        assert len(empty_decoder(document, torch.bfloat16).layers) >= model.layer_count
