"""Ling-3.0: bounded KDA with full-rank gates, and dense MLA with a gate for each head."""

from disagg.models.family import Family
from disagg.models.fields import Fields
from disagg.models.layers.block import Attention, Block
from disagg.models.layers.delta_rule import IS_LINEAR
from disagg.models.layers.kda import Kda, KdaShape
from disagg.models.layers.mla import Mla
from disagg.models.layers.mlp import feed_forward
from disagg.models.layers.mtp import MtpNames, MtpSpec
from disagg.models.layers.rope import Rope
from disagg.models.model import Model
from disagg.models.scope import Scope
from disagg_kernels.moe import Clamps

# The publisher's switches, each at the value that is implemented.
_FIXED = dict(
    gated_attention_proj_granularity_type="head_wise",
    group_norm_size=1,
    linear_silu=True,
    moe_router_enable_expert_bias=True,
    mtp_use_kda=False,
    no_kda_lora=True,
    rope_interleave=True,
    scale_router_input=False,
    score_function="sigmoid",
    up_proj_norm=False,
    use_bias=False,
    use_kda_lora=False,
    use_mla_nope=False,
    use_nGPT=False,
    use_qk_norm=True,
    use_qkv_bias=False,
    value_norm=False,
)
_LIMITS = "expert_swiglu_limit_list", "share_expert_swiglu_limit_list"


def _build(root: Scope, config: Fields) -> Model:
    layers, every = config.count("num_hidden_layers"), config.count("layer_group_size")
    listed = config.per_layer("layer_types", IS_LINEAR)
    is_kda = listed or [(layer + 1) % every != 0 for layer in range(layers)]
    if not listed and layers % every:  # references disagree on the layers left over
        raise config.error(
            "layer_group_size", f"must divide the {layers} layers, or give layer_types"
        )
    # transformers saves RoPE's width as head_dim, and KDA's under a name of its own.
    dim = config.count("linear_head_dim", config.get("head_dim"))
    heads, rotated = config.count("num_attention_heads"), config.count("qk_rope_head_dim")
    shape = KdaShape(heads, dim, config.count("short_conv_kernel_size", least=2))
    _check_switches(config, shape)
    bound = config.number("kda_lower_bound")
    if bound >= 0:
        raise config.error("kda_lower_bound", "must be negative")
    lower_bound = bound if config.flag("kda_safe_gate", True) else None
    routed, shared = (_limits(config, key) for key in _LIMITS)
    rope = Rope(config, rotated, root.device, pairs=True, fraction=rotated / dim)

    def attention(scope: Scope) -> Attention:
        if scope.layer < layers and is_kda[scope.layer]:
            return Kda(
                scope, config, lower_bound=lower_bound, full_gate=True, full_decay=True, shape=shape
            )
        output = scope.spelling("dense", "o_proj")
        return Mla(scope, config, gain=rope.mla_gain, gate="head", output=output, pairs=True)

    def block(scope: Scope) -> Block:
        mlp = feed_forward(scope, config, moe_limits=(routed[scope.layer], shared[scope.layer]))
        return Block(scope, config, attention(scope.at("attention", "self_attn")), mlp)

    draft = MtpSpec(block, names=MtpNames(norm="final_layernorm"))
    return Model(root, config, block, rope, draft=draft)


def _check_switches(config: Fields, kda: KdaShape) -> None:
    """Refuses other values of the fixed switches, and of the keys that repeat a width."""
    rotated = config.count("qk_rope_head_dim")
    repeats = dict(
        rotary_dim=rotated,
        partial_rotary_factor=rotated / kda.dim,
        linear_num_heads=kda.heads,
        linear_conv_kernel_dim=kda.taps,
        moe_shared_expert_intermediate_size=config.get("moe_intermediate_size"),
    )
    for key, value in (_FIXED | repeats).items():
        config.only(key, value)
    config.only("num_kv_heads_for_linear_attn", 0, kda.heads)


def _limits(config: Fields, key: str) -> list[Clamps | None]:
    """Each layer's limit after SiLU, where 0 is none. An MTP layer that is not listed has none."""
    layers = config.count("num_hidden_layers")
    limits = config.get(key) or [0] * layers
    is_list = isinstance(limits, list) and len(limits) >= layers
    if not is_list or not all(type(limit) in (int, float) and limit >= 0 for limit in limits):
        raise config.error(key, f"must have a limit, or 0, for each of {layers} layers")
    return [Clamps.after_silu(float(limit)) if limit else None for limit in [*limits, 0]]


LING = Family(
    _build,
    defaults=dict(
        rms_norm_eps=1e-6,
        max_position_embeddings=262144,
        rope_theta=6e6,
        layer_group_size=6,
        short_conv_kernel_size=4,
        kda_lower_bound=-5.0,
        first_k_dense_replace=2,
        num_experts_per_tok=8,
        n_group=8,
        topk_group=4,
        routed_scaling_factor=2.5,
    ),
    aliases=dict(
        n_routed_experts=("num_experts", "num_local_experts"),
        n_shared_experts="num_shared_experts",
        # transformers saves these under Kimi-Linear's names.
        max_position_embeddings="model_max_length",
        n_group="num_expert_group",
        norm_topk_prob="moe_renormalize",
        num_experts_per_tok="num_experts_per_token",
        num_nextn_predict_layers="num_mtp_layers",
    ),
    scale_format="arbitrary_fp32",
)
