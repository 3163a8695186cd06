"""GLM-5.3-Flash (text): bounded KDA, sparse MLA without RoPE, pooled keys, hyper-connections."""

from disagg.models.family import Family
from disagg.models.fields import Fields
from disagg.models.layers.block import Attention, Block, HyperBlock
from disagg.models.layers.indexer import Indexer, own_indexers, selection_width
from disagg.models.layers.kda import Kda
from disagg.models.layers.mla import Mla
from disagg.models.layers.mlp import feed_forward
from disagg.models.layers.mtp import MtpSpec
from disagg.models.model import Model
from disagg.models.scope import Scope

_IS_SPARSE = {
    "linear_attention": False,
    "full_attention": True,
    "deepseek_sparse_attention": True,
    "indexed_attention": True,
}


def _build(root: Scope, config: Fields) -> Model:
    config.only("qk_rope_head_dim", 0)
    config.only("mhc", True)
    config.only("mla_use_nope", True)
    config.only("index_kpool_compress", True)
    config.only("index_kpool_always_select_tail", True)
    layers = range(config.count("num_hidden_layers"))
    sparse = config.per_layer("layer_types", _IS_SPARSE) or [n % 4 == 3 for n in layers]
    own = own_indexers(config, sparse)
    lower_bound, limit = _lower_bound(config), config.number("swiglu_limit")

    def attention(scope: Scope) -> Attention:
        if scope.layer in layers and not sparse[scope.layer]:
            return Kda(scope, config, lower_bound=lower_bound)
        indexer = None
        if own[scope.layer]:
            indexer = Indexer(scope.at("indexer"), config, pairs=True, pooled=True)
        return Mla(scope, config, selected=selection_width(config, pooled=True), indexer=indexer)

    def block(scope: Scope) -> Block:
        mixer = attention(scope.at("self_attn"))
        kind = HyperBlock if scope.layer in layers else Block  # an MTP layer has one stream
        return kind(scope, config, mixer, feed_forward(scope, config, limit))

    return Model(root, config, block, streams=config.count("hc_mult"), draft=MtpSpec(block))


def _lower_bound(config: Fields) -> float | None:
    section = config.section("linear_attn_config")
    bound = section.get("gate_lower_bound", config.get("linear_lower_bound", -5.0))
    safe = section.flag("safe_gate", config.get("linear_attn_config") is not None)
    if bound is None:
        return -5.0 if safe else None
    if section.number("gate_lower_bound", bound) >= 0:
        raise section.error("gate_lower_bound", "must be negative")
    return float(bound)


GLM5_NEXT = Family(
    _build,
    dict(
        rms_norm_eps=1e-5,
        max_position_embeddings=1048576,
        first_k_dense_replace=3,
        num_experts_per_tok=8,
        n_group=1,
        topk_group=1,
        routed_scaling_factor=2.5,
        swiglu_limit=10.0,
        qk_rope_head_dim=0,
        index_topk=2048,
        index_kpool=16,
        hc_mult=4,
        hc_eps=1e-6,
        hc_sinkhorn_iters=20,
    ),
    scale_format="arbitrary_fp32",
)
