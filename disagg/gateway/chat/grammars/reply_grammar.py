"""The grammar of a whole reply: free reasoning, and then content or calls that obey a schema."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from disagg.gateway.chat.formats.base import ReplyFormat
from disagg.gateway.chat.grammars.lark import Lark
from disagg.gateway.chat.grammars.schemas import Schema
from disagg.tokenizer.tokenizer import Tokenizer

# Whether the prompt has opened the reasoning, has left that to the model, or has ruled it out.
Thinking = Literal["open", "allowed", "off"]
_SPACE = r"/\n{1,2}/?"


class Offered(NamedTuple):
    name: str
    schema: Schema
    exact: bool


def reply_grammar(
    form: ReplyFormat,
    tokenizer: Tokenizer,
    thinking: Thinking,
    content: Schema | Literal["any", "none"],
    tools: Sequence[Offered],
    one_call: bool,
) -> str:
    lark, endings = Lark(tokenizer), []
    if isinstance(content, dict):
        endings.append(f"{lark.json(content, exact=True)} {lark.literal(form.content_close)}")
    if tools and content == "any":
        endings += _after_any_content(lark, form, tools, one_call)
    elif tools:
        endings.append(_calls(lark, form, tools, one_call, form.content_close + form.section_open))
    rest = f"{lark.one_of(endings)} {lark.literal(form.reply_close)}"
    if thinking == "off":
        return lark.grammar(rest)
    space = lark.literal(form.content_open) or ("" if content == "any" else _SPACE)
    thought = f"{lark.until(form.think_close)} {space}"
    if thinking == "allowed":
        thought = f"({lark.literal(form.think_open)} {thought})?"
    return lark.grammar(f"{thought} {rest}")


def _after_any_content(
    lark: Lark, form: ReplyFormat, tools: Sequence[Offered], one_call: bool
) -> list[str]:
    if form.content_close:
        calls = _calls(lark, form, tools, one_call, form.section_open)
        return [f"{lark.until(form.content_close)} ({calls})?"]
    calls = _calls(lark, form, tools, one_call, "", opened=not form.section_open)
    return [lark.without(form.calls_open), f"{lark.until(form.calls_open)} {calls}"]


def _calls(
    lark: Lark,
    form: ReplyFormat,
    tools: Sequence[Offered],
    one_call: bool,
    lead: str,
    opened: bool = False,
) -> str:
    """`opened`: the first call's opening marker has been written."""

    def any_call(lead: str) -> str:
        return lark.one_of(form.call_rule(lark, lead, *tool) for tool in tools)

    opening = form.before_call + form.call_open
    first = any_call("" if opened else lead + opening)
    more = "" if one_call else any_call(form.between_calls + opening) + "*"
    return f"{first} {more} {lark.literal(form.after_calls + form.section_close)}"
