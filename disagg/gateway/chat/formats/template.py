"""Renders a Jinja chat template in a sandbox, as transformers does."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from disagg.gateway.chat import json_text
from disagg.gateway.chat.formats.base import ReplyFormat
from disagg.gateway.chat.formats.conversation import (
    Arguments,
    ChatError,
    Messages,
    Tools,
    with_later_system_as_user,
    with_null_content,
)
from disagg.gateway.chat.formats.efforts import nearest_efforts
from disagg.gateway.chat.formats.json_calls import DEEPSEEK_V31
from disagg.gateway.chat.formats.tool_text import with_calls_as_text, with_tools_described

_QUESTION = [{"role": "user", "content": "Why?"}]
_LATER = "A later instruction."
_TURNS = [*_QUESTION, {"role": "assistant", "content": "So."}]
_CALLED = "some_function"
_CALL = dict(id="1", type="function", function=dict(name=_CALLED, arguments=Arguments()))


class Template:
    def __init__(self, source: str, settings: Mapping[str, Any], fmt: ReplyFormat) -> None:
        """`settings` is tokenizer_config.json. Raises jinja2.TemplateSyntaxError."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        # Jinja's own filter escapes HTML and sorts keys; templates expect one that does not.
        environment.filters["tojson"] = json_text.dumps
        variables: dict[str, Any] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        variables |= dict(raise_exception=_refuse, strftime_now=_now)
        self._template, self._fmt = environment.from_string(source, variables), fmt
        names = {name.name for name in environment.parse(source).find_all(nodes.Name)}
        self._lists_tools, self._writes_calls = "tools" in names, "tool_calls" in source
        self._efforts = nearest_efforts(
            source, lambda effort: self._probe(_QUESTION, reasoning_effort=effort)
        )
        later = self._probe([*_TURNS, {"role": "system", "content": _LATER}, *_QUESTION])
        as_user = self._probe([*_TURNS, {"role": "user", "content": _LATER}, *_QUESTION])
        self._loses_later_system = _LATER not in (later or "") and _LATER in (as_user or "")
        calls = ({"role": "assistant", "content": c, "tool_calls": [_CALL]} for c in ("", None))
        empty, null = (_CALLED in (self._probe([*_QUESTION, call]) or "") for call in calls)
        self._wants_null_content = null and not empty

    def __call__(self, messages: Messages, tools: Tools, variables: Mapping[str, Any]) -> str:
        if tools and not self._lists_tools:
            if self._writes_calls and self._fmt is DEEPSEEK_V31:
                raise ChatError(
                    "this model's chat template has no place for tools, whose wording is only in "
                    "its model card: give the server a --chat-template that has it"
                )
            messages = with_tools_described(messages, tools, self._fmt)
        if not self._writes_calls and any("tool_calls" in message for message in messages):
            messages = with_calls_as_text(messages, self._fmt)
        if self._wants_null_content:
            messages = with_null_content(messages)
        if self._loses_later_system:
            messages = with_later_system_as_user(messages)
        if effort := self._efforts.get(str(variables.get("reasoning_effort"))):
            variables = {**variables, "reasoning_effort": effort}
        return self._render(messages, tools, variables)

    def _probe(self, messages: Messages, **variables: str) -> str | None:
        try:
            return self._render(
                messages, (), dict(thinking=True, enable_thinking=True, **variables)
            )
        except ChatError:
            return None

    def _render(self, messages: Messages, tools: Tools, variables: Mapping[str, Any]) -> str:
        given = dict(messages=messages, tools=tools or None, add_generation_prompt=True)
        try:
            return self._template.render({"documents": None, **variables, **given})
        except ChatError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise ChatError(f"the chat template failed: {error}") from None


class _Generation(Extension):
    """The {% generation %} tag, which marks assistant text for training and changes nothing."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _refuse(reason: str) -> NoReturn:
    raise ChatError(reason)
