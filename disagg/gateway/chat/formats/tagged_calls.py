"""Tool-call formats with a tag per argument and unquoted strings.

They are those of GLM, Ling-3.0, DeepSeek-V3.2, Kimi-K3, and Qwen3-Coder and Qwen3.5.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace

from disagg.gateway.chat import json_text
from disagg.gateway.chat.formats import parameters
from disagg.gateway.chat.formats.base import ANY_NAME, SPACE, Call, ReplyFormat
from disagg.gateway.chat.formats.parameters import Kind, kinds_of, parameters_of, type_of
from disagg.gateway.chat.grammars.lark import Lark
from disagg.gateway.chat.grammars.schemas import Schema, SchemaError
from disagg.gateway.chat.parsing.scanner import END


@dataclass(frozen=True, kw_only=True)
class TaggedCalls(ReplyFormat):
    value_start: str  # how the tag that opens a value begins
    value_pattern: str  # of that tag, with the key and its label, which says how it is written
    raw_label: str | None = None  # of an unquoted string; None if the format has no labels
    value_close: str
    no_arguments: str = ""  # what stands in their place
    close_pattern: str = ""  # reads `call_close`, if that is more than one tag
    python_literals: bool = False  # the model may write True, False and None

    @abstractmethod
    def value_open(self, key: str, type: str, raw: bool) -> str:
        """The tag that opens an argument. A `raw` value is an unquoted string; others are JSON."""

    def read_key(self, text: str) -> str:
        return text

    def write(self, call: Call, number: int) -> str:
        body = self.write_head(call.name, number + 1)
        for key, value in call.arguments.items():
            body += self.value_open(key, type_of(value), raw := isinstance(value, str))
            body += (value if raw else json_text.dumps(value)) + self.value_close
        return body + ("" if call.arguments else self.no_arguments) + self.tail

    def call_rule(self, lark: Lark, lead: str, name: str, schema: Schema, strict: bool) -> str:
        rule = [self.head_rule(lark, lead, name)]
        for key, required in parameters_of(schema, strict):
            ways = [self._value_rule(lark, schema, key, k, strict) for k in kinds_of(schema, key)]
            if any(ways):
                rule.append(lark.one_of(filter(None, ways)) + ("" if required else "?"))
            elif required:
                raise SchemaError(f"no value of {key} is valid")
        endings = dict.fromkeys(x + self.tail + self.call_close for x in ("", self.no_arguments))
        return " ".join([*rule, lark.one_of(map(lark.literal, endings))])

    def _value_rule(self, lark: Lark, tool: Schema, key: str, kind: Kind, strict: bool) -> str:
        """The grammar rule for one type of an argument; empty if no value is valid."""
        raw = self.value_open(key, "string", raw=True)
        if kind.choices:
            choices = lark.one_of(lark.literal(x + self.value_close) for x in kind.choices)
            return f"{lark.literal(raw)} {choices}"
        if not lark.is_satisfiable(schema := parameters.self_contained(tool, kind.schema), strict):
            return ""
        if kind.is_any_string or (kind.type == "string" and not strict):
            return f"{lark.literal(raw)} {lark.until(self.value_close)}"
        opening = lark.literal(self.value_open(key, kind.type, raw=False))
        return f"{opening} {lark.json(schema, strict)} {lark.literal(self.value_close)}"


class _Glm(TaggedCalls):
    """GLM's format. Arguments carry no type, so it comes from the tool's schema."""

    def value_open(self, key: str, type: str, raw: bool) -> str:
        return f"<arg_key>{key}</arg_key><arg_value>"


class _Ling(TaggedCalls):
    """GLM's tags, with line breaks between some."""

    def value_open(self, key: str, type: str, raw: bool) -> str:
        return f"<arg_key>{key}</arg_key>\n<arg_value>"


class _QwenCoder(TaggedCalls):
    def value_open(self, key: str, type: str, raw: bool) -> str:
        return f"\n<parameter={key}>\n"


class _Dsml(TaggedCalls):
    def value_open(self, key: str, type: str, raw: bool) -> str:
        return f'\n<{DSML}parameter name="{key}" string="{str(raw).lower()}">'


class _Xtml(TaggedCalls):
    def value_open(self, key: str, type: str, raw: bool) -> str:
        # A string with a pattern or a length can be enforced only as JSON.
        label = "json" if type == "string" and not raw else type
        return f'{OPEN}argument key="{escape(key)}" type="{label}"{SEPARATOR}'

    def read_key(self, text: str) -> str:
        return text.replace("&quot;", '"').replace("&amp;", "&")


def escape(attribute: str) -> str:
    return attribute.replace("&", "&amp;").replace('"', "&quot;")


_GLM_KEY = "<arg_key>((?:(?!</arg_key>|<arg_key>).){0,512})</arg_key>" + SPACE + "<arg_value>()"
GLM = _Glm(
    call_open="<tool_call>",
    head="$NAME",
    head_pattern=ANY_NAME + "(?=<arg_key>|</tool_call>)",
    unknown_tool_pattern=_GLM_KEY,
    value_start="<arg_key>",
    value_pattern=_GLM_KEY,
    value_close="</arg_value>",
    call_close="</tool_call>",
    inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
LING = replace(_Ling(**vars(GLM)), head="$NAME\n", tail="\n", between_calls="\n")

_QWEN_KEY = r"<parameter=([^<>\n]{0,512})>(?:\n|(?=[^\n]))()"
QWEN3_CODER = _QwenCoder(
    call_open="<tool_call>",
    head="\n<function=$NAME>",
    head_pattern=f"{SPACE}<function={ANY_NAME}>",
    value_start="\n<parameter=",
    value_pattern=_QWEN_KEY,
    value_close="\n</parameter>",
    python_literals=True,
    tail="\n",
    call_close="</function>\n</tool_call>",
    close_pattern=f"(?:</function>{SPACE}(?:</tool_call>|(?={END}))|</tool_call>)",
    between_calls="\n",
)

_QUOTED = '"([^"]{0,512})"'
DSML = "｜DSML｜"
DEEPSEEK_V32 = _Dsml(
    before_calls="\n\n",
    section_open=f"<{DSML}function_calls>",
    before_call="\n",
    call_open=f"<{DSML}invoke",
    head=' name="$NAME">',
    head_pattern=f'{SPACE}name="{ANY_NAME}"{SPACE}>',
    value_start=f"\n<{DSML}parameter",
    value_pattern=f'<{DSML}parameter{SPACE}name={_QUOTED}{SPACE}string="(true|false)"{SPACE}>',
    raw_label="true",
    value_close=f"</{DSML}parameter>",
    no_arguments="\n",
    tail="\n",
    call_close=f"</{DSML}invoke>",
    after_calls="\n",
    section_close=f"</{DSML}function_calls>",
)

OPEN, CLOSE, SEPARATOR = "<|open|>", "<|close|>", "<|sep|>"
KIMI_K3 = _Xtml(
    think_open=f"{OPEN}think{SEPARATOR}",
    think_close=f"{CLOSE}think{SEPARATOR}",
    content_open=f"{OPEN}response{SEPARATOR}",
    content_close=f"{CLOSE}response{SEPARATOR}",
    section_open=f"{OPEN}tools{SEPARATOR}",
    call_open=f"{OPEN}call",
    head=f' tool="$NAME" index="$NUMBER"{SEPARATOR}',
    head_pattern=rf'{SPACE}tool="{ANY_NAME}"(?:{SPACE}index={_QUOTED})?{SPACE}<\|sep\|>',
    value_start=f"{OPEN}argument",
    value_pattern=rf"<\|open\|>argument{SPACE}key={_QUOTED}{SPACE}type={_QUOTED}{SPACE}<\|sep\|>",
    raw_label="string",
    value_close=f"{CLOSE}argument{SEPARATOR}",
    call_close=f"{CLOSE}call{SEPARATOR}",
    section_close=f"{CLOSE}tools{SEPARATOR}",
    reply_close=f"{CLOSE}message{SEPARATOR}",
)
