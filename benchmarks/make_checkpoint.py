"""Writes a checkpoint with random weights, in a released model's widths and format.

python benchmarks/make_checkpoint.py NAME FOLDER [FIELD=JSON ...]

kimi-fp8     the whole Kimi-Linear; MLPs and experts in block fp8, attention in bf16 (51 GB)
dsa-fp8      8 layers of GLM-5 with all 256 experts, in block fp8 (55 GB)
glm-fp8      8 layers of GLM-5.3-Flash with all 288 experts; MLPs and experts in block fp8 (42 GB)
glm-rank     one of eight ranks of the whole GLM-5.3-Flash, as a model of its own (40 GB)
llama8b-fp8  the whole Llama-3.1-8B, in fp8 with a scale for each channel (9 GB)
ling-tiny    the whole Ling-3.0-tiny, in bf16 (16 GB)
qwen-27b     the whole text model of Qwen3.5-27B, in bf16 (54 GB)
"""

import argparse
import json
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

if __name__ == "__main__":  # as a script, it would not find its own package
    sys.path[0] = str(Path(__file__).parents[1])

from tests.oracle import make_slice

NAMES = "kimi-fp8", "dsa-fp8", "glm-fp8", "glm-rank", "llama8b-fp8", "ling-tiny", "qwen-27b"
Shapes = dict[str, tuple[int, ...]]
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
_BF16 = dict(dtype="bfloat16", pad_token_id=None, eos_token_id=None, tie_word_embeddings=False)
_LING: dict[str, Any] = dict(
    _BF16, model_type="bailing_hybrid", architectures=["BailingMoeV3ForCausalLM"],
    vocab_size=157184, hidden_size=1536, intermediate_size=4608, num_hidden_layers=24,
    layer_group_size=4, num_attention_heads=16, num_key_value_heads=16, head_dim=128,
    q_lora_rank=256, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    first_k_dense_replace=1, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=512,
    max_position_embeddings=131072, num_nextn_predict_layers=0,
)  # fmt: skip
QWEN_27B: dict[str, Any] = dict(
    _BF16, model_type="qwen3_5_text", vocab_size=248320, hidden_size=5120, intermediate_size=17408,
    num_hidden_layers=64, full_attention_interval=4, num_attention_heads=24, num_key_value_heads=4,
    head_dim=256, linear_num_key_heads=16, linear_num_value_heads=48, linear_key_head_dim=128,
    linear_value_head_dim=128, max_position_embeddings=262144,
    rope_parameters=dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25),
)  # fmt: skip


def write(name: str, folder: Path, **changes: Any) -> None:
    if name == "llama8b-fp8":
        config = _LLAMA | changes
        with mock.patch.object(make_slice, "tensor_shapes", lambda *_: _llama_shapes(config)):
            make_slice.make("glm-slice", folder, fp8="channel")
    elif name in ("ling-tiny", "qwen-27b"):
        base, shapes_of = (_LING, _ling_shapes) if name == "ling-tiny" else (QWEN_27B, _qwen_shapes)
        config = base | changes
        draw = partial(_draw, make_slice.draw, centred=base is QWEN_27B)
        with mock.patch.multiple(make_slice, tensor_shapes=lambda *_: shapes_of(config), draw=draw):
            make_slice.make("glm-slice", folder)
    else:
        model, own, quantized = _SLICES[name]
        with mock.patch.object(make_slice, "_PROJECTIONS", quantized):
            make_slice.make(model, folder, fp8="block", **own | changes)
        config = json.loads((folder / "config.json").read_text())
        layers = range(45 if quantized is _MLPS else 0)
        plain = [f"model.layers.{i}.self_attn.{module}" for i in layers for module in _ATTENTION]
        config["quantization_config"]["modules_to_not_convert"] = ["lm_head", *plain]
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def _draw(draw: Callable[..., Any], name: str, *others: Any, centred: bool) -> Any:
    """Qwen's norms add 1 to their weights, and Ling has its own name for the router's bias."""
    tensor = draw(name.replace("expert_bias", "e_score_correction_bias"), *others)
    return tensor - 1 if centred and re.search(r"(?<!linear_attn\.)norm\.weight", name) else tensor


def _model(config: dict[str, Any], layer: Callable[[int], Shapes], embedding: str) -> Shapes:
    hidden = config["hidden_size"]
    norms: Shapes = {f"{x}_layernorm.weight": (hidden,) for x in ("input", "post_attention")}
    shapes: Shapes = {"model.norm.weight": (hidden,)}
    for name in (f"model.{embedding}", "lm_head"):
        shapes[f"{name}.weight"] = config["vocab_size"], hidden
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in (layer(i) | norms).items()}
    return shapes


def _weights(module: str, **shapes: tuple[int, ...]) -> Shapes:
    return {f"{module}.{name}.weight": shape for name, shape in shapes.items()}


def _llama_shapes(config: dict[str, Any]) -> Shapes:
    hidden = config["hidden_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = make_slice._mlp("mlp", hidden, config["intermediate_size"])
    for kind, rows in dict(q=hidden, k=keys, v=keys, o=hidden).items():
        layer[f"self_attn.{kind}_proj.weight"] = rows, hidden
    return _model(config, lambda _: layer, "embed_tokens")


def _ling_shapes(config: dict[str, Any]) -> Shapes:
    c = SimpleNamespace(**config)
    hidden, heads, rank = c.hidden_size, c.num_attention_heads, c.kv_lora_rank
    width = heads * c.head_dim
    kda = _weights(
        "attention", b_proj=(heads, hidden), o_norm=(c.head_dim,), o_proj=(hidden, width),
        **{f"{x}_proj": (width, hidden) for x in "qkvfg"},
        **{f"{x}_conv1d": (width, 1, 4) for x in "qkv"},
    ) | {"attention.A_log": (heads,), "attention.dt_bias": (width,)}  # fmt: skip
    mla = _weights(
        "attention", q_a_proj=(c.q_lora_rank, hidden), q_a_layernorm=(c.q_lora_rank,),
        q_b_proj=(heads * (c.qk_nope_head_dim + c.qk_rope_head_dim), c.q_lora_rank),
        kv_a_proj_with_mqa=(rank + c.qk_rope_head_dim, hidden), kv_a_layernorm=(rank,),
        kv_b_proj=(heads * (c.qk_nope_head_dim + c.v_head_dim), rank),
        g_proj=(heads, hidden), dense=(hidden, heads * c.v_head_dim),
    )  # fmt: skip
    dense = make_slice._mlp("mlp", hidden, c.intermediate_size)
    moe = {"mlp.gate.weight": (c.num_experts, hidden), "mlp.gate.expert_bias": (c.num_experts,)}
    for name in ("shared_experts", *(f"experts.{e}" for e in range(c.num_experts))):
        moe |= make_slice._mlp(f"mlp.{name}", hidden, c.moe_intermediate_size)

    def layer(i: int) -> Shapes:
        attention = kda if (i + 1) % c.layer_group_size else mla
        return attention | (dense if i < c.first_k_dense_replace else moe)

    return _model(config, layer, "word_embeddings")


def _qwen_shapes(config: dict[str, Any]) -> Shapes:
    c = SimpleNamespace(**config)
    hidden, heads, dim = c.hidden_size, c.linear_num_value_heads, c.linear_key_head_dim
    qkv = (2 * c.linear_num_key_heads + heads) * dim
    linear = _weights(
        "linear_attn", in_proj_qkv=(qkv, hidden), in_proj_z=(heads * dim, hidden),
        in_proj_b=(heads, hidden), in_proj_a=(heads, hidden), conv1d=(qkv, 1, 4), norm=(dim,),
        out_proj=(hidden, heads * dim),
    ) | {"linear_attn.A_log": (heads,), "linear_attn.dt_bias": (heads,)}  # fmt: skip
    queries, keys = c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim
    full = _weights(
        "self_attn", q_proj=(2 * queries, hidden), k_proj=(keys, hidden), v_proj=(keys, hidden),
        o_proj=(hidden, queries), q_norm=(c.head_dim,), k_norm=(c.head_dim,),
    )  # fmt: skip
    mlp, every = make_slice._mlp("mlp", hidden, c.intermediate_size), c.full_attention_interval
    return _model(config, lambda i: (linear if (i + 1) % every else full) | mlp, "embed_tokens")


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
