"""Configs with the shapes of released models, for what needs no weights.

    python -m tests.oracle.released DIR

writes DIR/NAME/config.json for each. The shapes are transformers' defaults, and for Kimi-K3 those
of its published description; they were not copied from the released files.
"""

import json
import sys
from pathlib import Path

from transformers import AutoConfig

from tests.oracle import kimi_k3, make_slice, quantized_models

FP8 = dict(quantization_config=quantized_models.CONFIGS["block"])


def k3(layers=93):
    mla = [n for n in range(1, layers + 1) if n % 4 == 0 or n == layers]
    kda = [n for n in range(1, layers + 1) if n not in mla]
    text = kimi_k3.TEXT | dict(
        linear_attn_config=dict(
            kimi_k3.KDA, kda_layers=kda, full_attn_layers=mla, num_heads=96, head_dim=128
        ),
        quantization_config=quantized_models.CONFIGS["mxfp4"],
        num_hidden_layers=layers, vocab_size=163840, hidden_size=7168, intermediate_size=33792,
        num_attention_heads=96, num_key_value_heads=96, q_lora_rank=1536, kv_lora_rank=512,
        qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, num_experts=896,
        num_experts_per_token=16, moe_intermediate_size=3072, routed_expert_hidden_size=3584,
        activation_situ_beta=4.0, activation_situ_linear_beta=25.0, attn_res_block_size=12,
        max_position_embeddings=1048576,
    )  # fmt: skip
    return dict(model_type="kimi_k3", text_config=text)


def configs():
    def default(family, **fields):
        return AutoConfig.for_model(family, **fields).to_dict()

    kimi = make_slice.FIELDS["kimi-slice"] | dict(num_hidden_layers=27)
    return {
        "kimi-linear": make_slice.build_config("kimi-slice", kimi),
        "glm-5.3-flash": default("glm5_next", text_config=dict(index_kpool=4)) | FP8,
        "deepseek-v3": default("deepseek_v3", max_position_embeddings=163840) | FP8,
        "deepseek-v3.2": default("deepseek_v32") | FP8,
        "glm-5": default("glm_moe_dsa") | FP8,
        "kimi-k3": k3(),
    }


if __name__ == "__main__":
    for name, config in configs().items():
        folder = Path(sys.argv[1], name)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config, indent=1))
