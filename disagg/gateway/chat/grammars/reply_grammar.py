"""Structured output for a chat reply: free reasoning, then schema-bound content or tool calls."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from disagg.gateway.chat.formats.base import ReplyFormat
from disagg.gateway.chat.grammars.constraints import Constraint
from disagg.gateway.chat.grammars.lark import Lark
from disagg.gateway.chat.grammars.schemas import Schema
from disagg.tokenizer.tokenizer import Tokenizer

# Whether the prompt has opened the reasoning, has left that to the model, or has ruled it out.
Thinking = Literal["open", "allowed", "off"]
_SPACE = r"/\n{1,2}/?"


class ToolSpec(NamedTuple):
    name: str
    schema: Schema
    strict: bool


def reply_grammar(
    fmt: ReplyFormat,
    tokenizer: Tokenizer,
    thinking: Thinking,
    content: Schema | Constraint | Literal["any", "none"],
    tools: Sequence[ToolSpec],
    one_call: bool,
) -> str:
    lark, endings = Lark(tokenizer), []
    if isinstance(content, dict):
        endings.append(f"{lark.json(content, strict=True)} {lark.literal(fmt.content_close)}")
    elif isinstance(content, Constraint):
        endings.append(f"{lark.rule(content.rule)} {lark.literal(fmt.content_close)}")
    if tools and content == "any":
        endings += _after_any_content(lark, fmt, tools, one_call)
    elif tools:
        lead = fmt.content_close + fmt.before_calls + fmt.section_open
        endings.append(_calls(lark, fmt, tools, one_call, lead))
    rest = f"{lark.one_of(endings)} {lark.literal(fmt.reply_close)}"
    if thinking == "off":
        return lark.grammar(rest)
    space = lark.literal(fmt.content_open) or (
        "" if content == "any" or fmt.before_calls else _SPACE
    )
    reasoning = f"{lark.until(fmt.think_close)} {space}"
    if thinking == "allowed":
        reasoning = f"({lark.literal(fmt.think_open)} {reasoning})?"
    return lark.grammar(f"{reasoning} {rest}")


def _after_any_content(
    lark: Lark, fmt: ReplyFormat, tools: Sequence[ToolSpec], one_call: bool
) -> list[str]:
    if fmt.bare:
        return [lark.not_starting_with(fmt.call_start), _calls(lark, fmt, tools, one_call, "")]
    if fmt.content_close:
        calls = _calls(lark, fmt, tools, one_call, fmt.section_open)
        return [f"{lark.until(fmt.content_close)} ({calls})?"]
    calls = _calls(lark, fmt, tools, one_call, "", opened=not fmt.section_open)
    return [lark.without(fmt.calls_open), f"{lark.until(fmt.calls_open)} {calls}"]


def _calls(
    lark: Lark,
    fmt: ReplyFormat,
    tools: Sequence[ToolSpec],
    one_call: bool,
    lead: str,
    opened: bool = False,
) -> str:
    """The rule for the tool calls. `opened`: the first call's opening marker precedes it."""

    def any_call(lead: str) -> str:
        return lark.one_of(fmt.call_rule(lark, lead, *tool) for tool in tools)

    opening = fmt.before_call + fmt.call_open
    first = any_call("" if opened else lead + opening)
    more = "" if one_call else any_call(fmt.between_calls + opening) + "*"
    return f"{first} {more} {lark.literal(fmt.after_calls + fmt.section_close)}"
