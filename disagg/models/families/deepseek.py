"""MLA in every layer, and a mixture of experts: DeepSeek-V3 and V3.2, Kimi-K2 and GLM-5."""

from functools import partial

from disagg.models.family import Family
from disagg.models.fields import Fields
from disagg.models.layers.block import Block
from disagg.models.layers.indexer import Indexer, own_indexers, selection_width
from disagg.models.layers.mla import Mla
from disagg.models.layers.mlp import feed_forward
from disagg.models.layers.mtp import MtpSpec
from disagg.models.layers.rope import Rope
from disagg.models.model import Model
from disagg.models.scope import Scope


def _build_dense(root: Scope, config: Fields) -> Model:
    config.per_layer("layer_types", {"full_attention": True})
    pairs = config.flag("rope_interleave", True)
    rope = Rope(config, config.count("qk_rope_head_dim"), root.device, pairs=pairs)

    def block(scope: Scope) -> Block:
        attention = Mla(scope.at("self_attn"), config, gain=rope.mla_gain, pairs=pairs)
        return Block(scope, config, attention, feed_forward(scope, config))

    return Model(root, config, block, rope, draft=MtpSpec(block))


def _build_sparse(root: Scope, config: Fields, *, indexer_pairs: bool) -> Model:
    config.per_layer("layer_types", {"deepseek_sparse_attention": True, "indexed_attention": True})
    config.only("rope_interleave", True)
    config.only("indexer_rope_interleave", indexer_pairs)
    rope = Rope(config, config.count("qk_rope_head_dim"), root.device, pairs=True)
    own = own_indexers(config, sparse=[True] * config.count("num_hidden_layers"))
    selected = selection_width(config)

    def block(scope: Scope) -> Block:
        mla = scope.at("self_attn")
        indexer = (
            Indexer(mla.at("indexer"), config, pairs=indexer_pairs) if own[scope.layer] else None
        )
        attention = Mla(
            mla, config, selected=selected, indexer=indexer, gain=rope.mla_gain, pairs=True
        )
        return Block(scope, config, attention, feed_forward(scope, config))

    return Model(root, config, block, rope, draft=MtpSpec(block))


_V3 = dict(
    rms_norm_eps=1e-6,
    max_position_embeddings=4096,
    first_k_dense_replace=3,
    num_experts_per_tok=8,
    n_group=8,
    topk_group=4,
    routed_scaling_factor=2.5,
)
_V32 = _V3 | dict(max_position_embeddings=163840, index_topk=2048)
_GLM = _V32 | dict(max_position_embeddings=202752, rms_norm_eps=1e-5, n_group=1, topk_group=1)
_ALIASES = {"n_routed_experts": "num_experts"}

DEEPSEEK_V3 = Family(_build_dense, _V3, scale_format="pow2_fp32")
DEEPSEEK_V32 = Family(partial(_build_sparse, indexer_pairs=False), _V32, _ALIASES, "pow2_fp32")
GLM_MOE_DSA = Family(partial(_build_sparse, indexer_pairs=True), _GLM, _ALIASES, "arbitrary_fp32")
