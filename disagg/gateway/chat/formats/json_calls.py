"""Tool-call formats with JSON arguments: Qwen3, Kimi-K2, DeepSeek-V3 and V3.1, and Llama 3."""

import re
from dataclasses import dataclass, replace

from disagg.gateway.chat import json_text
from disagg.gateway.chat.formats.base import ANY_NAME, SPACE, Call, ReplyFormat
from disagg.gateway.chat.grammars.lark import Lark
from disagg.gateway.chat.grammars.schemas import Schema


@dataclass(frozen=True, kw_only=True)
class JsonCalls(ReplyFormat):
    is_object: bool = False  # a call is one JSON object, so its name may come last

    def write(self, call: Call, number: int) -> str:
        return self.write_head(call.name, number) + json_text.dumps(call.arguments) + self.tail

    def call_rule(self, lark: Lark, lead: str, name: str, schema: Schema, strict: bool) -> str:
        head = self.head_rule(lark, lead, name)
        return f"{head} {lark.json(schema, strict)} {lark.literal(self.tail + self.call_close)}"


def _json_head(arguments: str) -> str:
    """The pattern of an object's start, from its name to the start of its arguments."""
    parts = '"name"', ":", r'"([^"\\]{0,300})"', ",", f'"(?:{arguments})"', ":", r"(?=\{)"
    return SPACE + SPACE.join(parts)


QWEN3 = JsonCalls(
    call_open="<tool_call>",
    head='\n{"name": "$NAME", "arguments": ',
    head_pattern=SPACE + r"\{" + _json_head("arguments"),
    is_object=True,
    tail="}\n",
    call_close="</tool_call>",
    between_calls="\n",
)

_ARGUMENTS = "<|tool_call_argument_begin|>"
KIMI_K2 = JsonCalls(
    section_open="<|tool_calls_section_begin|>",
    call_open="<|tool_call_begin|>",
    head=f"functions.$NAME:$NUMBER{_ARGUMENTS}",
    head_pattern=rf"{SPACE}(?:functions\.)?+{ANY_NAME}:\d{{1,9}}{SPACE}{re.escape(_ARGUMENTS)}",
    call_close="<|tool_call_end|>",
    section_close="<|tool_calls_section_end|>",
    inner_markers=(_ARGUMENTS,),
    numbers_calls=True,
)

_SEPARATOR = "<｜tool▁sep｜>"
DEEPSEEK_V31 = JsonCalls(
    section_open="<｜tool▁calls▁begin｜>",
    call_open="<｜tool▁call▁begin｜>",
    head=f"$NAME{_SEPARATOR}",
    head_pattern=ANY_NAME + _SEPARATOR,
    call_close="<｜tool▁call▁end｜>",
    section_close="<｜tool▁calls▁end｜>",
    inner_markers=(_SEPARATOR,),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    head=f"function{_SEPARATOR}$NAME\n```json\n",
    tail="\n```",
    head_pattern=f"{SPACE}function{_SEPARATOR}{ANY_NAME}```json",
    between_calls="\n",
)

_FUNCTION = SPACE + SPACE.join(['"type"', ":", '"function"', ","])
LLAMA3 = JsonCalls(
    call_open="{",
    head='"name": "$NAME", "parameters": ',
    head_pattern=f"(?:{_FUNCTION})?{_json_head('parameters|arguments')}",
    unknown_tool_pattern="(?!)",
    tail="}",
    call_close="",
    between_calls="; ",
    bare=True,
)
