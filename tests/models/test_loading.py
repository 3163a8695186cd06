import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from disagg.common import hub
from disagg.common.errors import ConfigError, ModelError
from disagg.models.loader import load_model
from disagg_kernels.backends import Kernels
from tests.oracle import make_slice, tiny_models
from tests.oracle.tiny_models import assert_matches, prompt
from tests.support.engines import make_engine, request, run

CPU = torch.device("cpu")


def load(folder, on_progress=None):
    return load_model(folder, CPU, torch.float32, Kernels(CPU), on_progress)


@pytest.fixture
def edited(checkpoint, tmp_path):
    def edit(family, config=lambda c: None, tensors=lambda t: None):
        folder = shutil.copytree(checkpoint(family), tmp_path / family)
        document = json.loads((folder / "config.json").read_text())
        config(document.get("text_config", document))
        (folder / "config.json").write_text(json.dumps(document))
        weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
        tensors(weights)
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        return folder

    return edit


def assert_refused(folder, naming):
    with pytest.raises(ModelError, match=naming) as raised:
        load(folder)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("family", "key", "value", "named"),
    [
        ("llama", "model_type", "mamba", "'mamba' is not implemented"),
        ("llama", "hidden_act", "gelu", None),
        ("llama", "sliding_window", 32, None),
        ("deepseek_v32", "alibi", True, None),
        ("llama", "partial_rotary_factor", 0.5, None),
        ("llama", "attn_logit_softcapping", 50.0, None),
        ("llama", "quantization_config", {"quant_method": "awq"}, None),
        ("llama", "rope_parameters", {"rope_type": "longrope"}, "longrope"),
        ("llama", "rope_parameters", {"mrope_section": [1, 2]}, "mrope_section"),
        ("llama", "hidden_size", "64", None),
        ("llama", "vocab_size", None, "vocab_size is missing"),
        ("qwen3", "use_sliding_window", True, None),
        ("qwen3", "layer_types", ["sliding_attention"] * 4, "sliding_attention"),
        ("deepseek_v3", "scoring_func", "softmax", None),
        ("deepseek_v3", "topk_method", "greedy", None),
        ("deepseek_v3", "attention_bias", True, None),
        ("deepseek_v3", "moe_layer_freq", 2, None),
        ("deepseek_v3", "n_group", 3, None),
        ("deepseek_v32", "rope_interleave", False, None),
        ("glm_moe_dsa", "indexer_types", ["shared"] * 4, "layer 0 has no indexer to share"),
        ("glm5_next", "indexer_types", ["full"] * 3 + ["shared"] * 2, "layer 3 has no indexer"),
        ("glm5_next", "index_kpool_always_select_tail", False, None),
        ("kimi_linear", "gate_lower_bound", -5.0, None),
        ("kimi_linear", "linear_attn_config", {"gate_lower_bound": 5.0}, "gate_lower_bound"),
        ("kimi_linear", "linear_attn_config", {"allow_neg_eigval": True}, "allow_neg_eigval"),
        ("kimi_linear", "dsa_config", {"dsa_layers": [2]}, None),
        ("kimi_linear", "activation_situ_beta", -4, None),
        ("kimi_linear", "latent_moe_use_norm", True, None),
        ("deepseek_v3", "hidden_act", "situ", None),
        ("deepseek_v3", "attn_res_block_size", 12, None),
        ("deepseek_v3", "mla_use_output_gate", True, None),
        ("deepseek_v3", "routed_expert_hidden_size", 32, None),
        ("glm5_next", "use_full_rank_gate", True, None),
    ],
)
def test_a_key_that_is_not_implemented_is_named(edited, family, key, value, named):
    assert_refused(edited(family, config=lambda c: c.update({key: value})), named or key)


@pytest.mark.parametrize(
    ("family", "key", "value", "named"),
    [
        ("llama", "text_config", "llama", "text_config = 'llama' must be an object"),
        ("qwen3", "layer_types", [["full_attention"]] * 4, "in layer_types"),
        ("llama", "rope_parameters", dict(rope_theta=0), "rope_theta = 0 must be more than 1"),
        ("llama", "rope_parameters", dict(rope_type="linear", factor=0), "factor = 0"),
        ("llama", "rope_parameters", dict(rope_type="yarn", factor=2, beta_slow=0), "beta_slow"),
    ],
)
def test_a_value_that_means_nothing_is_named(edited, family, key, value, named):
    assert_refused(edited(family, config=lambda c: c.update({key: value})), named)


@pytest.mark.parametrize("kda_layers", [3, [1, 2]])
def test_kimis_lists_must_name_each_layer_once(edited, kda_layers):
    lists = dict(kda_layers=kda_layers, full_attn_layers=[4])
    folder = edited("kimi_linear", lambda c: c.update(layer_types=None, linear_attn_config=lists))
    assert_refused(folder, "must name each layer once")


NAME = "model.layers.1.self_attn.kv_b_proj.weight"


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda t: t.pop(NAME), f"no tensor {NAME}"),
        (lambda t: t.update({NAME: t[NAME].T.contiguous()}), rf"{NAME} has shape \[32, 160\]"),
        (lambda t: t.update({NAME: t[NAME].to(torch.float8_e4m3fn)}), f"{NAME} is torch.float8"),
        (lambda t: t.update({NAME + "_scale": torch.ones(1)}), f"does not use: {NAME}_scale"),
        (lambda t: t.pop("lm_head.weight"), "no tensor lm_head.weight"),
    ],
)
def test_a_bad_tensor_is_named(edited, edit, named):
    assert_refused(edited("deepseek_v3", tensors=edit), named)


def test_damaged_files_are_named(edited):
    folder = edited("llama")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert_refused(folder, "cannot read .*model.safetensors")
    weights.unlink()
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        hub.locate(str(folder))


def test_draft_layers_are_skipped_and_unknown_keys_are_reported(edited, caplog):
    folder = edited(
        "deepseek_v3",
        config=lambda c: c.update(novelty=1),
        tensors=lambda t: t.update({"model.layers.4.eh_proj.weight": torch.ones(2)}),
    )
    assert len(load(folder).model.blocks) == 4
    assert caplog.messages == ["config.json has keys that this version does not know: novelty"]


def test_shards_load_as_the_same_weights(checkpoint, tmp_path):
    """save_pretrained also puts Kimi's dense MLP under block_sparse_moe."""
    whole, progress = checkpoint("kimi_linear"), []
    tiny_models.load(whole).save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(hub.weight_files(tmp_path)) > 2
    load(tmp_path, progress.append)
    assert progress == sorted(progress) and progress[-1] == 1
    assert run(make_engine(tmp_path), [request(prompt(20))]) == run(
        make_engine(whole), [request(prompt(20))]
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_files_are_unmapped_as_loading_goes(checkpoint, tmp_path, monkeypatch):
    def count_mapped(_):
        maps = Path("/proc/self/maps").read_text()
        counts.append(sum(str(file) in maps for file in files))

    tiny_models.load(checkpoint("llama")).save_pretrained(tmp_path, max_shard_size="60KB")
    files, counts = hub.weight_files(tmp_path), []
    monkeypatch.setattr("disagg.models.checkpoint._MOST_MAPPED_BYTES", 0)
    load(tmp_path, count_mapped)
    assert len(files) > 8 and max(counts) == 1


def test_the_digest_follows_the_weights_and_not_the_files(checkpoint, edited, tmp_path):
    digest = load(checkpoint("llama")).weights_digest
    tiny_models.load(checkpoint("llama")).save_pretrained(tmp_path / "cut", max_shard_size="99KB")
    assert load(tmp_path / "cut").weights_digest == digest
    changed = edited("llama", tensors=lambda t: t["lm_head.weight"][100, 3].add_(1e-3))
    assert load(changed).weights_digest != digest


def test_the_older_spelling_of_rope_scaling(checkpoint, edited):
    def respell(config):
        rope = config["rope_scaling"] = config.pop("rope_parameters")
        config["rope_theta"], rope["type"] = rope.pop("rope_theta"), rope.pop("rope_type")

    (output,) = run(make_engine(edited("deepseek_v3", respell)), [request(prompt(90))])
    assert_matches(tiny_models.load(checkpoint("deepseek_v3")), prompt(90), output)


@pytest.mark.parametrize("model", make_slice.FIELDS)
def test_configs_as_publishers_write_them(model, tmp_path, caplog):
    widths = dict(
        vocab_size=256, hidden_size=64, intermediate_size=48, moe_intermediate_size=16,
        num_attention_heads=2, linear_num_heads=2, linear_head_dim=16, kv_lora_rank=32,
        num_hidden_layers=4,
    )  # fmt: skip
    widths = {key: width for key, width in widths.items() if key in make_slice.FIELDS[model]}
    experts = "num_experts" if model == "kimi-slice" else "n_routed_experts"
    make_slice.make(model, tmp_path, **widths, **{experts: 12})
    (output,) = run(make_engine(tmp_path), [request(prompt(30))])
    assert not [r for r in caplog.records if r.name.startswith("disagg") and r.levelname != "INFO"]
    assert_matches(tiny_models.load(tmp_path), prompt(30), output)


def test_a_pool_must_divide_the_page(checkpoint):
    with pytest.raises(ConfigError, match="--page-size 16 is not a multiple of the 32 tokens"):
        make_engine(checkpoint("glm5_next", index_kpool=32, index_topk=32))
