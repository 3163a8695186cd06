"""Tool-call formats with JSON arguments: Qwen3, Kimi-K2, DeepSeek-V3 and V3.1."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from disagg.gateway.chat import json_text
from disagg.gateway.chat.formats.base import NAME, Call, ReplyFormat
from disagg.gateway.chat.grammars.lark import Lark
from disagg.gateway.chat.grammars.schemas import Schema

_WHOLE_STRINGS = re.compile(r'(?:[^"]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class JsonCalls(ReplyFormat):
    pattern: str = ""  # of a body, with its name and arguments; without one, it is an object

    def write(self, call: Call, number: int) -> str:
        return self.write_head(call.name, number) + json_text.dumps(call.arguments) + self.tail

    def read(self, body: str, schemas: Mapping[str, Schema]) -> Call:
        if not self.pattern:
            return _from_object(body)
        if not (found := re.fullmatch(self.pattern, body.strip(), re.DOTALL)):
            raise ValueError("it has no name")
        return Call(found[1], json_text.loads_object(found[2].strip() or "{}"))

    def is_within_value(self, body: str) -> bool:
        return not _WHOLE_STRINGS.fullmatch(body)

    def call_rule(self, lark: Lark, lead: str, name: str, schema: Schema, strict: bool) -> str:
        head = self.head_rule(lark, lead, name)
        return f"{head} {lark.json(schema, strict)} {lark.literal(self.tail + self.call_close)}"


def _from_object(body: str) -> Call:
    call = json_text.loads_object(body)
    name, arguments = call.pop("name", None), call.pop("arguments", {})
    arguments = json_text.loads(arguments) if isinstance(arguments, str) else arguments
    if call or not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("it is not a name and arguments")
    return Call(name, arguments)


QWEN3 = JsonCalls(
    call_open="<tool_call>",
    head='\n{"name": "$NAME", "arguments": ',
    tail="}\n",
    call_close="</tool_call>",
    between_calls="\n",
)

_ARGUMENTS = "<|tool_call_argument_begin|>"
KIMI_K2 = JsonCalls(
    section_open="<|tool_calls_section_begin|>",
    call_open="<|tool_call_begin|>",
    head=f"functions.$NAME:$NUMBER{_ARGUMENTS}",
    pattern=rf"(?:functions\.)?+({NAME}):\d+\s*{re.escape(_ARGUMENTS)}(.*)",
    call_close="<|tool_call_end|>",
    section_close="<|tool_calls_section_end|>",
    inner_markers=(_ARGUMENTS,),
    calls_end_thinking=True,
    numbers_calls=True,
)

_SEPARATOR = "<｜tool▁sep｜>"
DEEPSEEK_V31 = JsonCalls(
    section_open="<｜tool▁calls▁begin｜>",
    call_open="<｜tool▁call▁begin｜>",
    head=f"$NAME{_SEPARATOR}",
    pattern=rf"({NAME})\s*{_SEPARATOR}(.*)",
    call_close="<｜tool▁call▁end｜>",
    section_close="<｜tool▁calls▁end｜>",
    inner_markers=(_SEPARATOR,),
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    head=f"function{_SEPARATOR}$NAME\n```json\n",
    tail="\n```",
    pattern=rf"function{_SEPARATOR}({NAME})\s*```json(.*)```",
    between_calls="\n",
)
