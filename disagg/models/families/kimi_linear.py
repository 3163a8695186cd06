"""Kimi-Linear: KDA with the softplus gate, and dense MLA whose shared key is never rotated."""

from disagg.models.family import Family
from disagg.models.fields import Fields
from disagg.models.layers.block import Attention, Block
from disagg.models.layers.kda import Kda
from disagg.models.layers.mla import Mla
from disagg.models.layers.mlp import feed_forward
from disagg.models.model import Model
from disagg.models.scope import Scope


def _build(root: Scope, config: Fields) -> Model:
    config.only("mla_use_nope", True)
    config.section("linear_attn_config").only("gate_lower_bound")
    is_kda = _kda_layers(config)

    def block(scope: Scope) -> Block:
        mixer = scope.at("self_attn")
        attention: Attention = (
            Kda(mixer, config, lower_bound=None) if is_kda[scope.layer] else Mla(mixer, config)
        )
        return Block(scope, config, attention, feed_forward(scope, config))

    return Model(root, config, block)


def _kda_layers(config: Fields) -> list[bool]:
    section, layers = config.section("linear_attn_config"), config.count("num_hidden_layers")
    kda, mla = section.get("kda_layers"), section.get("full_attn_layers")
    if listed := config.per_layer(
        "layer_types", {"linear_attention": True, "full_attention": False}
    ):
        return listed
    if kda is None or mla is None:
        return [layer == 0 or layer % 4 != 0 for layer in range(layers)]
    numbers = range(1, layers + 1)  # both lists count from 1
    if any((n in kda) == (n in mla) for n in numbers):
        raise section.error("kda_layers", "and full_attn_layers must name each layer once")
    return [n in kda for n in numbers]


KIMI_LINEAR = Family(
    _build,
    defaults=dict(
        rms_norm_eps=1e-5,
        max_position_embeddings=1048576,
        first_k_dense_replace=1,
        num_experts_per_tok=8,
        n_group=1,
        topk_group=1,
        routed_scaling_factor=2.446,
    ),
    aliases=dict(
        max_position_embeddings="model_max_length",
        n_group="num_expert_group",
        n_routed_experts="num_experts",
        n_shared_experts="num_shared_experts",
        norm_topk_prob="moe_renormalize",
        num_experts_per_tok="num_experts_per_token",
    ),
    scale_format="pow2_fp32",
)
