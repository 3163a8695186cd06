"""Chooses the model of transformers that is a checkpoint's reference, and builds it empty."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers

from disagg.common.errors import DisaggError

_SAME_AS = {"kimi_k2": "deepseek_v3", "kimi_k25": "deepseek_v3"}
_KIMI_K3_KEYS = (
    "attn_res_block_size",
    "gate_lower_bound",
    "mla_use_output_gate",
    "routed_expert_hidden_size",
    "use_full_rank_gate",
)


def transformers_lacks(document: Mapping[str, Any]) -> str | None:
    """The model's name if transformers cannot run it: its kimi_linear ignores Kimi-K3's keys."""
    text = document.get("text_config") or document
    settings = {**text, **(text.get("linear_attn_config") or {})}
    extended = any(map(settings.get, _KIMI_K3_KEYS)) or text.get("hidden_act") == "situ"
    name = str(document.get("model_type"))
    if name == "kimi_k3" or (name == "kimi_linear" and extended):
        return "Kimi-K3"
    return None if _SAME_AS.get(name, name) in transformers.CONFIG_MAPPING else name


def empty_decoder(document: Mapping[str, Any], dtype: torch.dtype) -> Any:
    """The text model without its head, on the meta device. No code of the checkpoint is run."""
    transformers.logging.set_verbosity_error()
    name = str(document.get("model_type"))
    fields = dict(document.get("text_config") or document)
    for key in ("model_type", "quantization_config", "auto_map", "dtype", "torch_dtype"):
        fields.pop(key, None)
    if "kda_lower_bound" in fields:  # the release has an integer, which transformers refuses
        fields["kda_lower_bound"] = float(fields["kda_lower_bound"])
    if name == "bailing_hybrid" and "linear_head_dim" in fields:  # it saves RoPE's as head_dim
        fields["head_dim"] = fields["linear_head_dim"]
    text = f"{name}_text"
    kind = text if text in transformers.CONFIG_MAPPING and name not in _SAME_AS else name
    try:
        config = transformers.CONFIG_MAPPING[_SAME_AS.get(kind, kind)](**fields)
        with torch.device("meta"):
            decoder = transformers.AutoModel.from_config(
                config, dtype=dtype, experts_implementation="eager", trust_remote_code=False
            )
    except Exception as error:  # its validators raise types of their own
        reason = " ".join(str(error).split())[:300]
        raise DisaggError(f"transformers cannot build this model: {reason}") from None
    for path, module in decoder.named_modules():
        if path.endswith(("q_a_layernorm", "kv_a_layernorm")):  # as the publishers serve them
            module.variance_epsilon = config.rms_norm_eps
    return decoder.eval()
