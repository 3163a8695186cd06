"""Llama and Qwen3: GQA and a dense MLP. Qwen3 also normalises each query and key head."""

from functools import partial

from disagg.models.family import Family
from disagg.models.fields import Fields
from disagg.models.layers.block import Block
from disagg.models.layers.gqa import Gqa, head_width
from disagg.models.layers.mlp import Mlp
from disagg.models.layers.rope import Rope
from disagg.models.model import Model
from disagg.models.scope import Scope


def _build(root: Scope, config: Fields, *, qwen: bool) -> Model:
    config.per_layer("layer_types", {"full_attention": True})
    if qwen:
        config.get("sliding_window")  # means nothing without use_sliding_window
    hidden, width = config.count("hidden_size"), config.count("intermediate_size")

    def block(scope: Scope) -> Block:
        attention = Gqa(scope.at("self_attn"), config, head_norms=qwen)
        mlp = Mlp(scope.at("mlp"), hidden, width, bias=config.flag("mlp_bias", False))
        return Block(scope, config, attention, mlp)

    return Model(root, config, block, Rope(config, head_width(config), root.device, pairs=False))


LLAMA = Family(partial(_build, qwen=False), dict(rms_norm_eps=1e-6, max_position_embeddings=2048))
QWEN3 = Family(
    partial(_build, qwen=True), dict(rms_norm_eps=1e-6, max_position_embeddings=32768, head_dim=128)
)
