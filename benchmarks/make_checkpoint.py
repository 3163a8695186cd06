"""Writes a checkpoint with random weights, in a released model's widths and format.

python benchmarks/make_checkpoint.py NAME FOLDER [FIELD=JSON ...]

kimi-fp8     the whole Kimi-Linear; MLPs and experts in block fp8, attention in bf16 (51 GB)
dsa-fp8      8 layers of GLM-5 with all 256 experts, in block fp8 (55 GB)
glm-fp8      8 layers of GLM-5.3-Flash with all 288 experts; MLPs and experts in block fp8 (42 GB)
glm-rank     one of eight ranks of the whole GLM-5.3-Flash, as a model of its own (40 GB)
llama8b-fp8  the whole Llama-3.1-8B, in fp8 with a scale for each channel (9 GB)
"""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any
from unittest import mock

sys.path[0] = str(Path(__file__).parents[1])  # as a script, it would not find its own package

from tests.oracle import make_slice

NAMES = "kimi-fp8", "dsa-fp8", "glm-fp8", "glm-rank", "llama8b-fp8"
_MLPS = re.compile(r".*\.layers\.\d+\.(mlp|block_sparse_moe)\..*(_proj|\.w[123])\.weight")
_NOT_HEAD_WEIGHTS = re.compile(r"(?!.*weights_proj)" + make_slice._PROJECTIONS.pattern)
# The last three are vLLM's names for the projections that it fuses.
_ATTENTION = (
    "q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj",
    "o_proj", "kv_b_proj", "kv_a_proj_with_mqa", "in_proj_qkvgfab", "in_proj_qkvbfg_a", "qkv_proj",
)  # fmt: skip
_ONE_RANK = dict(
    num_hidden_layers=45, n_routed_experts=288, num_attention_heads=8, linear_num_heads=8,
    intermediate_size=1536, moe_intermediate_size=256, vocab_size=19360,
)  # fmt: skip
# The slice that each is made from, its changes, and the tensors that are quantized.
_SLICES: dict[str, tuple[str, dict[str, int], re.Pattern[str]]] = {
    "kimi-fp8": ("kimi-linear", {}, _MLPS),
    "dsa-fp8": ("dsa-slice", dict(n_routed_experts=256), _NOT_HEAD_WEIGHTS),
    "glm-fp8": ("glm-slice", dict(n_routed_experts=288), _MLPS),
    "glm-rank": ("glm-slice", _ONE_RANK, _MLPS),
}
_E4M3 = dict(type="float", num_bits=8, symmetric=True)
_LLAMA: dict[str, Any] = dict(
    model_type="llama", architectures=["LlamaForCausalLM"], hidden_size=4096,
    intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=8,
    vocab_size=128256, rms_norm_eps=1e-5, rope_theta=500000.0, max_position_embeddings=131072,
    hidden_act="silu", tie_word_embeddings=False, dtype="bfloat16", bos_token_id=None,
    eos_token_id=None,
    rope_scaling=dict(
        rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
        original_max_position_embeddings=8192,
    ),
    quantization_config=dict(
        quant_method="compressed-tensors", format="float-quantized", ignore=["lm_head"],
        quantization_status="compressed",
        config_groups=dict(group_0=dict(
            targets=["Linear"],
            weights=dict(_E4M3, strategy="channel", dynamic=False),
            input_activations=dict(_E4M3, strategy="token", dynamic=True),
        )),
    ),
)  # fmt: skip


def write(name: str, folder: Path, **changes: Any) -> None:
    if name == "llama8b-fp8":
        config = _LLAMA | changes
        with mock.patch.object(make_slice, "tensor_shapes", lambda *_: _llama_shapes(config)):
            make_slice.make("glm-slice", folder, fp8="channel")
    else:
        model, own, quantized = _SLICES[name]
        with mock.patch.object(make_slice, "_PROJECTIONS", quantized):
            make_slice.make(model, folder, fp8="block", **own | changes)
        config = json.loads((folder / "config.json").read_text())
        layers = range(45 if quantized is _MLPS else 0)
        plain = [f"model.layers.{i}.self_attn.{module}" for i in layers for module in _ATTENTION]
        config["quantization_config"]["modules_to_not_convert"] = ["lm_head", *plain]
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def _llama_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, layers = config["hidden_size"], range(config["num_hidden_layers"])
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = make_slice._mlp("mlp", hidden, config["intermediate_size"])
    for kind, rows in dict(q=hidden, k=keys, v=keys, o=hidden).items():
        layer[f"self_attn.{kind}_proj.weight"] = rows, hidden
    layer |= {f"{norm}_layernorm.weight": (hidden,) for norm in ("input", "post_attention")}
    shapes = {f"model.layers.{i}.{name}": shape for i in layers for name, shape in layer.items()}
    for name in ("model.embed_tokens", "lm_head"):
        shapes[f"{name}.weight"] = config["vocab_size"], hidden
    return shapes | {"model.norm.weight": (hidden,)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("changes", nargs="*", metavar="FIELD=JSON")
    args = parser.parse_args()
    pairs = (change.split("=", 1) for change in args.changes)
    write(args.name, args.folder, **{field: json.loads(value) for field, value in pairs})


if __name__ == "__main__":
    main()
