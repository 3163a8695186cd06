"""What the tokenizers of Kimi-K2 and K2.5 do to the tools before their chat template sees them."""

from collections.abc import Mapping
from typing import Any

from disagg.common.hub import KIMI_TOKENIZER, KIMI_TOOLS
from disagg.gateway.chat.formats.conversation import Messages, Render, Tools
from disagg.gateway.chat.formats.prompt_code import PromptCode, refusal

_DECLARATIONS = "tools_ts_str"  # the template's variable for the tools in TypeScript


def with_tools_prepared(template: Render, source: str, code: PromptCode) -> Render:
    """Wraps a template whose text is `source`, if its checkpoint sorts or rewrites tools."""
    sorts = b"deep_sort_dict(tools)" in (code.source(KIMI_TOKENIZER) or b"")
    declare = None
    if _DECLARATIONS in source:
        if obstacle := code.obstacle(KIMI_TOOLS):
            return refusal("tools", obstacle)
        declare = code.function(KIMI_TOOLS, "encode_tools_to_typescript_style")

    def render(messages: Messages, tools: Tools, variables: Mapping[str, Any]) -> Any:
        tools = _sorted_keys(tools) if sorts else tools
        declared = {_DECLARATIONS: declare(tools)} if declare else {}
        return template(messages, tools, {**variables, **declared})

    return render if sorts or declare else template


def _sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted_keys(value[key]) for key in sorted(value)}
    return list(map(_sorted_keys, value)) if isinstance(value, list) else value
