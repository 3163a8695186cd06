"""Refuses config keys and tensors that no layer read, so that nothing is silently ignored."""

import logging
import re
from typing import Any

from disagg.common.errors import ModelError
from disagg.models.fields import Fields

log = logging.getLogger(__name__)

# Keys known to change the mathematics, with the values at which they change nothing. A family
# that implements one reads it, and is then not held to this table.
_KEYS_BY_NEUTRAL_VALUES: dict[tuple[Any, ...], str] = {
    (): "attention_chunk_size attention_multiplier attn_logit_softcapping clip_qkv index_topk "
    "final_logit_softcapping gate_lower_bound routed_expert_hidden_size sliding_window "
    "swiglu_limit",
    (False,): "alibi attention_bias attn_res_block_size latent_moe_use_norm mla_use_nope "
    "mla_use_output_gate mlp_bias rope_interleave rope_interleaved use_full_rank_gate use_qk_norm "
    "use_sliding_window",
    (1,): "embedding_multiplier hc_mult index_kpool is_causal logit_scale logits_scaling "
    "index_kpool_compress moe_layer_freq partial_rotary_factor residual_multiplier",
    ("sigmoid",): "moe_router_activation_func scoring_func",
    ("noaux_tc",): "topk_method",
}
_NEUTRAL = {key: values for values, keys in _KEYS_BY_NEUTRAL_VALUES.items() for key in keys.split()}
_NEUTRAL["pruned_heads"] = ({},)
# Where other tools, such as MLX, declare their formats.
OTHER_QUANTIZATION = "compression_config", "quantization", "quantize_config"
# Training settings, bookkeeping, and values that follow from others.
_HARMLESS = re.compile(
    r"_.*|.*_token_id|.*dropout|.*aux.*|.*dtype|transformers.*|architectures|auto_map|model_type|"
    r"initializer_range|use_cache|pretraining_tp|ep_size|output_.*|return_dict|vision_config|"
    r"is_llama_config|(qk_)?head_dim|max_window_layers|num_nextn_predict_layers|num_mtp_layers|"
    r"index_share_for_mtp_iteration|mtp_loss_scaling_factor|mtp_num_hidden_layers|base_model_.*_plan|"
    r"max_position_embeddings|rope_(theta|scaling|parameters)|indexer_rope_interleave|"
    r"use_grouped_topk|num_local_experts|chunk_size_feed_forward|is_encoder_decoder|"
    r"id2label|label2id|problem_type|"
    # What transformers 4 wrote into every nested config. Sampling follows generation_config.json.
    r"add_cross_attention|bad_words_ids|(begin_)?suppress_tokens|cross_attention_hidden_size|"
    r"(diversity|length|repetition|exponential_decay_length)_penalty|do_sample|early_stopping|"
    r"(encoder_)?no_repeat_ngram_size|finetuning_task|is_decoder|(max|min)_length|prefix|"
    r"num_(beam_groups|beams|return_sequences)|remove_invalid_values|return_dict_in_generate|"
    r"task_specific_params|temperature|tf_legacy_loss|tie_encoder_decoder|tokenizer_class|"
    r"top_[kp]|torchscript|typical_p|use_bfloat16"
)
# Vision, an MTP layer that was not asked for, and fixed scales for rounding what is here either not
# rounded, or scaled token by token.
_SKIPPED_TENSORS = re.compile(
    r"((model\.)?visual|vision_tower|mm_projector|mtp)\..*|.*\.rotary_emb\.inv_freq|"
    r".*\.(input|input_global|activation|output|q|k|v|kv|prob)_scale(_ub)?"
)


def check_before_loading(config: Fields, activations: tuple[str, ...]) -> None:
    """Refuses at once what would otherwise fail only after a long load."""
    config.only("hidden_act", *activations)
    for key in ("dsa_config", *OTHER_QUANTIZATION):
        config.only(key)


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
