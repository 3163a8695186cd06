"""Kimi-Linear: KDA with the softplus gate, and dense MLA whose shared key is never rotated.

Kimi-K3 (text) is the same family with more keys set: the bounded gate, full-rank output gates,
attention residuals, a latent MoE and SiTU.
"""

from functools import partial

from disagg.models.family import SILU, Family
from disagg.models.fields import Fields
from disagg.models.layers.attention_residual import AttentionResiduals
from disagg.models.layers.block import Attention, Block
from disagg.models.layers.delta_rule import IS_LINEAR
from disagg.models.layers.kda import Kda
from disagg.models.layers.mla import Mla
from disagg.models.layers.mlp import feed_forward
from disagg.models.layers.mtp import MtpSpec
from disagg.models.model import Model
from disagg.models.scope import Scope
from disagg_kernels.moe import SoftLimits


def _build(root: Scope, config: Fields) -> Model:
    config.only("mla_use_nope", True)
    kda, is_kda = config.section("linear_attn_config"), _kda_layers(config)
    bound = None if kda.get("gate_lower_bound") is None else kda.number("gate_lower_bound")
    if bound is not None and bound >= 0:
        raise kda.error("gate_lower_bound", "must be negative")
    full_gate, limit = kda.flag("use_full_rank_gate", False), _soft_limits(config)
    gated = config.flag("mla_use_output_gate", False)
    latent = config.count("routed_expert_hidden_size", 0, least=0)

    def attention(scope: Scope) -> Attention:
        if scope.layer < len(is_kda) and is_kda[scope.layer]:
            return Kda(scope, config, lower_bound=bound, full_gate=full_gate)
        return Mla(scope, config, gate="channel" if gated else None)

    def block(scope: Scope) -> Block:
        mixer = attention(scope.at("self_attn"))
        return Block(scope, config, mixer, feed_forward(scope, config, limit, latent))

    banked = (
        partial(AttentionResiduals, config=config) if config.get("attn_res_block_size") else None
    )
    draft = MtpSpec(block, takes_normed=False)
    return Model(root, config, block, make_residual=banked, draft=draft)


def _soft_limits(config: Fields) -> SoftLimits | None:
    def limit(key: str) -> float | None:
        return None if config.get(key) is None else config.number(key, above=0)

    gate, up = limit("activation_situ_beta"), limit("activation_situ_linear_beta")
    return SoftLimits(gate or 1.0, up) if config.get("hidden_act") == "situ" else None


def _kda_layers(config: Fields) -> list[bool]:
    section, layers = config.section("linear_attn_config"), config.count("num_hidden_layers")
    kda, mla = section.get("kda_layers"), section.get("full_attn_layers")
    if listed := config.per_layer("layer_types", IS_LINEAR):
        return listed
    if kda is None or mla is None:
        return [layer == 0 or layer % 4 != 0 for layer in range(layers)]
    numbers = range(1, layers + 1)  # both lists count from 1
    are_lists = isinstance(kda, list) and isinstance(mla, list)
    if not are_lists or any((n in kda) == (n in mla) for n in numbers):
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
    activations=(*SILU, "situ"),
)
KIMI_K3 = KIMI_LINEAR._replace(
    defaults=dict(
        rms_norm_eps=1e-6,
        max_position_embeddings=4096,
        first_k_dense_replace=0,
        n_shared_experts=0,
        n_group=1,
        topk_group=1,
        routed_scaling_factor=1.0,
    )
)
