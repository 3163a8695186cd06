"""Qwen3-Next, Qwen3.5 and later (text): Gated DeltaNet, with gated GQA in every fourth layer."""

from dataclasses import replace
from functools import partial

from disagg.models.families.llama import QWEN3_MOE
from disagg.models.family import SILU, Family
from disagg.models.fields import Fields
from disagg.models.layers.block import Attention, Block
from disagg.models.layers.delta_rule import IS_LINEAR
from disagg.models.layers.gated_delta_net import GatedDeltaNet
from disagg.models.layers.gqa import Gqa, head_width
from disagg.models.layers.mlp import Mlp, qwen_feed_forward
from disagg.models.layers.mtp import MtpNames, MtpSpec
from disagg.models.layers.rope import Rope, rope_settings
from disagg.models.model import Model
from disagg.models.scope import Scope

_MTP = MtpNames("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", module="mtp")


def _build(root: Scope, config: Fields, *, experts: bool, interleaved: bool = False) -> Model:
    config.only("attn_output_gate", True)
    config.only("output_gate_type", *SILU)
    config.only("mtp_use_dedicated_embeddings", False)
    config.get("sliding_window")  # means nothing without use_sliding_window
    layers, every = config.count("num_hidden_layers"), config.count("full_attention_interval")
    listed = config.per_layer("layer_types", IS_LINEAR)
    linear = listed or [(layer + 1) % every != 0 for layer in range(layers)]
    fraction = _rotated_fraction(config)
    rotated = int(head_width(config) * fraction)

    def attention(scope: Scope) -> Attention:
        if scope.layer < layers and linear[scope.layer]:
            return GatedDeltaNet(scope.at("linear_attn"), config, interleaved=interleaved)
        return Gqa(scope.at("self_attn"), config, head_norms=True, gated=True, rotated=rotated)

    def block(scope: Scope) -> Block:
        if experts:
            return Block(scope, config, attention(scope), qwen_feed_forward(scope, config))
        config.get("mlp_only_layers")  # all are
        mlp = Mlp(scope.at("mlp"), config.count("hidden_size"), config.count("intermediate_size"))
        return Block(scope, config, attention(scope), mlp)

    rope = Rope(config, rotated, root.device, pairs=False, fraction=fraction)
    draft = MtpSpec(block, names=_MTP)
    return Model(replace(root, zero_centred=True), config, block, rope, draft=draft)


def _rotated_fraction(config: Fields) -> float:
    rope, key = rope_settings(config), "partial_rotary_factor"
    for unused in ("mrope_interleaved", "mrope_section"):
        rope.get(unused)  # a text's position is the same on all three axes
    fraction = rope.number(key, config.number(key), above=0)
    if fraction > 1 or head_width(config) * fraction % 2:
        source = config if rope.get(key) is None else rope
        raise source.error(key, "must leave an even number of a head's channels")
    return fraction


_DEFAULTS = dict(
    QWEN3_MOE.defaults,
    norm_topk_prob=True,
    head_dim=256,
    partial_rotary_factor=0.25,
    full_attention_interval=4,
    linear_conv_kernel_dim=4,
    num_nextn_predict_layers=0,
)
_ALIASES = dict(QWEN3_MOE.aliases or {}, num_nextn_predict_layers="mtp_num_hidden_layers")

QWEN3_5 = Family(partial(_build, experts=False), _DEFAULTS, _ALIASES)
QWEN3_5_MOE = Family(partial(_build, experts=True), _DEFAULTS, _ALIASES)
QWEN3_NEXT = Family(
    partial(_build, experts=True, interleaved=True),
    _DEFAULTS | dict(num_experts_per_tok=10, num_nextn_predict_layers=1),  # which it does not state
    _ALIASES,
)
