"""Reasoning and tool-call formats, and their selection for a model."""

from disagg.gateway.chat.formats.base import ReplyFormat
from disagg.gateway.chat.formats.json_calls import DEEPSEEK_V3, DEEPSEEK_V31, KIMI_K2, LLAMA3, QWEN3
from disagg.gateway.chat.formats.tagged_calls import DEEPSEEK_V32, GLM, KIMI_K3

# Strings that identify each format in a chat template. The first to match wins.
_SIGNS: list[tuple[tuple[str, ...], ReplyFormat]] = [
    (("<arg_key>",), GLM),
    (("<|tool_call_begin|>",), KIMI_K2),
    (("<|open|>", "<|sep|>"), KIMI_K3),
    (("｜DSML｜",), DEEPSEEK_V32),
    ((DEEPSEEK_V3.call_open, "```json"), DEEPSEEK_V3),
    ((DEEPSEEK_V31.call_open,), DEEPSEEK_V31),
    (("<tool_call>",), QWEN3),
    (("<|start_header_id|>",), LLAMA3),
    (('"parameters":',), LLAMA3),
]
_OF_FAMILY = {
    "deepseek_v3": DEEPSEEK_V31,
    "deepseek_v32": DEEPSEEK_V32,
    "glm5_next": GLM,
    "glm_moe_dsa": GLM,
    "kimi_k3": KIMI_K3,
    "kimi_linear": KIMI_K2,
}


def format_for(family: str, template: str) -> ReplyFormat:
    """Picks a format by chat template, then by family: Kimi-K2's model_type is deepseek_v3."""
    shown = (fmt for signs, fmt in _SIGNS if all(sign in template for sign in signs))
    return next(shown, _OF_FAMILY.get(family, QWEN3))
