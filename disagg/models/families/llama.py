"""Llama and Qwen3: GQA. Qwen3 also normalises each query and key head, and may have experts."""

from functools import partial

from disagg.models.family import Family
from disagg.models.fields import Fields
from disagg.models.layers.block import Block
from disagg.models.layers.gqa import Gqa, head_width
from disagg.models.layers.mlp import Mlp, qwen_feed_forward
from disagg.models.layers.rope import Rope
from disagg.models.model import Model
from disagg.models.scope import Scope


def _build(root: Scope, config: Fields, *, qwen: bool, experts: bool = False) -> Model:
    config.per_layer("layer_types", {"full_attention": True})
    if qwen:
        config.get("sliding_window")  # means nothing without use_sliding_window

    def block(scope: Scope) -> Block:
        attention = Gqa(scope.at("self_attn"), config, head_norms=qwen)
        if experts:
            return Block(scope, config, attention, qwen_feed_forward(scope, config))
        hidden, width = config.count("hidden_size"), config.count("intermediate_size")
        mlp = Mlp(scope.at("mlp"), hidden, width, bias=config.flag("mlp_bias", False))
        return Block(scope, config, attention, mlp)

    return Model(root, config, block, Rope(config, head_width(config), root.device, pairs=False))


LLAMA = Family(partial(_build, qwen=False), dict(rms_norm_eps=1e-6, max_position_embeddings=2048))
QWEN3 = Family(
    partial(_build, qwen=True), dict(rms_norm_eps=1e-6, max_position_embeddings=32768, head_dim=128)
)
QWEN3_MOE = Family(
    partial(_build, qwen=True, experts=True),
    defaults=dict(
        rms_norm_eps=1e-6,
        max_position_embeddings=32768,
        num_experts_per_tok=8,
        norm_topk_prob=False,
        n_group=1,
        topk_group=1,
        routed_scaling_factor=1.0,
    ),
    aliases=dict(n_routed_experts=("num_experts", "num_local_experts")),
)
