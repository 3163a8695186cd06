"""Reasoning and tool-call formats, and their selection for a model."""

from disagg.gateway.chat.formats.base import ReplyFormat
from disagg.gateway.chat.formats.json_calls import DEEPSEEK_V3, DEEPSEEK_V31, KIMI_K2, LLAMA3, QWEN3
from disagg.gateway.chat.formats.tagged_calls import DEEPSEEK_V32, GLM, KIMI_K3, LING, QWEN3_CODER

# Strings that identify each format in a chat template. The first to match wins.
_SIGNS: list[tuple[tuple[str, ...], ReplyFormat]] = [
    (("<arg_key>", "<role>"), LING),
    (("<arg_key>",), GLM),
    (("<|tool_call_begin|>",), KIMI_K2),
    (("<|open|>", "<|sep|>"), KIMI_K3),
    (("｜DSML｜",), DEEPSEEK_V32),
    ((DEEPSEEK_V3.call_open, "```json"), DEEPSEEK_V3),
    ((DEEPSEEK_V31.call_open,), DEEPSEEK_V31),
    (("<tool_call>", "<function=", "<parameter="), QWEN3_CODER),
    (("<tool_call>",), QWEN3),
    (("<|start_header_id|>",), LLAMA3),
    (('"parameters":',), LLAMA3),
]
_OF_FAMILY = {
    "bailing_hybrid": LING,
    "deepseek_v3": DEEPSEEK_V31,
    "deepseek_v32": DEEPSEEK_V32,
    "glm5_next": GLM,
    "glm_moe_dsa": GLM,
    "kimi_k2": KIMI_K2,
    "kimi_k25": KIMI_K2,
    "kimi_k3": KIMI_K3,
    "kimi_linear": KIMI_K2,
    "qwen3_5": QWEN3_CODER,
    "qwen3_5_moe": QWEN3_CODER,
}


def format_for(family: str, template: str) -> ReplyFormat:
    """Picks a format by chat template, then by family: one family may have several."""
    shown = (fmt for signs, fmt in _SIGNS if all(sign in template for sign in signs))
    return next(shown, _OF_FAMILY.get(family, QWEN3))
