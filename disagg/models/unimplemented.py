"""Refuses config keys and tensors that no layer read, so that nothing is silently ignored."""

import logging
import re
from typing import Any

from disagg.common.errors import ModelError
from disagg.models.fields import Fields

log = logging.getLogger(__name__)

# Keys known to change the mathematics, with the values at which they change nothing. A family
# that implements one reads it, and is then not held to this table.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "alibi": (False,),
    "attention_bias": (False,),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "attn_logit_softcapping": (),
    "attn_res_block_size": (0,),
    "clip_qkv": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (),
    "gate_lower_bound": (),
    "hc_mult": (1,),
    "index_kpool": (1,),
    "index_topk": (),
    "is_causal": (True,),
    "latent_moe_use_norm": (False,),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "mla_use_nope": (False,),
    "mla_use_output_gate": (False,),
    "mlp_bias": (False,),
    "moe_layer_freq": (1,),
    "moe_router_activation_func": ("sigmoid",),
    "partial_rotary_factor": (1,),
    "residual_multiplier": (1,),
    "rope_interleave": (False,),
    "rope_interleaved": (False,),
    "routed_expert_hidden_size": (),
    "scoring_func": ("sigmoid",),
    "sliding_window": (),
    "swiglu_limit": (),
    "topk_method": ("noaux_tc",),
    "use_full_rank_gate": (False,),
    "use_qk_norm": (False,),
    "use_sliding_window": (False,),
}
# Training settings, bookkeeping, and values that follow from others.
_HARMLESS = re.compile(
    r"_.*|.*_token_id|.*dropout|.*aux.*|.*dtype|transformers.*|architectures|auto_map|model_type|"
    r"initializer_range|use_cache|pretraining_tp|ep_size|output_.*|return_dict|vision_config|"
    r"is_llama_config|(qk_)?head_dim|max_window_layers|num_nextn_predict_layers|num_mtp_layers|"
    r"index_share_for_mtp_iteration|"
    r"max_position_embeddings|rope_(theta|scaling|parameters)|indexer_rope_interleave|"
    r"use_grouped_topk|num_local_experts|chunk_size_feed_forward|is_encoder_decoder|"
    r"id2label|label2id|problem_type"
)
# Vision, and fixed scales for rounding what is here either not rounded, or scaled token by token.
_SKIPPED_TENSORS = re.compile(
    r"((model\.)?visual|vision_tower|mm_projector)\..*|.*\.rotary_emb\.inv_freq|"
    r".*\.(input|activation|output|q|k|v|kv|prob)_scale(_ub)?"
)


def check_before_loading(config: Fields, activations: tuple[str, ...]) -> None:
    """Refuses at once what would otherwise fail only after a long load."""
    config.only("hidden_act", *activations)
    config.only("dsa_config")


def check_unread_keys(config: Fields) -> None:
    unknown = []
    for key in config.unread():
        if key in _NEUTRAL:
            config.only(key, *_NEUTRAL[key])
        elif not _HARMLESS.fullmatch(key):
            unknown.append(key)
    kda = config.section("linear_attn_config")
    for listing in ("kda_layers", "full_attn_layers"):
        kda.get(listing)  # may repeat layer_types
    kda.refuse_unread()
    if unknown:
        log.warning("config.json has keys that this version does not know: %s", ", ".join(unknown))


def check_unread_tensors(names: list[str], layers: int) -> None:
    for name in names:
        layer = re.search(r"\blayers\.(\d+)\.", name)
        is_draft_layer = layer is not None and int(layer[1]) >= layers
        if not is_draft_layer and not _SKIPPED_TENSORS.fullmatch(name):
            raise ModelError(f"the checkpoint has a tensor that this model does not use: {name}")
