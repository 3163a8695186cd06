"""Renders a conversation as the prompt that a model was trained on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import jinja2

from disagg.common import hub
from disagg.common.errors import ConfigError
from disagg.gateway.chat.formats import deepseek_v32, format_for, kimi_k3
from disagg.gateway.chat.formats.base import ReplyFormat
from disagg.gateway.chat.formats.conversation import (
    ChatError,
    Messages,
    Tools,
    with_numbered_calls,
    with_results_in_order,
)
from disagg.gateway.chat.formats.template import Template
from disagg.tokenizer.tokenizer import Piece

Render = Callable[[Messages, Tools, Mapping[str, Any]], str | list[Piece]]
_OWN_RENDERERS: dict[str, Render] = {
    "deepseek_v32": deepseek_v32.render,
    "kimi_k3": kimi_k3.render,
}


@dataclass(frozen=True)
class ChatRenderer:
    form: ReplyFormat
    plain: Render
    with_tools: Render
    may_think: bool = False  # even if the prompt has not opened the reasoning
    knows_developer: bool = False

    def __call__(
        self, messages: Messages, tools: Tools = (), variables: Mapping[str, Any] | None = None
    ) -> str | list[Piece]:
        if not self.knows_developer:
            messages = [
                {**m, "role": "system"} if m["role"] == "developer" else m for m in messages
            ]
        messages = with_results_in_order(messages)
        if self.form.numbers_calls:
            messages = with_numbered_calls(messages)
        variables = dict(variables or {})
        for name, other in (("thinking", "enable_thinking"), ("enable_thinking", "thinking")):
            if other in variables:  # families differ in what they call it
                variables.setdefault(name, variables[other])
        return (self.with_tools if tools else self.plain)(messages, tools, variables)


def renderer_for(family: str, folder: Path, template_file: str | None) -> ChatRenderer:
    """The template that was asked for, else the checkpoint's, else the family's own format."""
    settings = hub.read_json(folder / "tokenizer_config.json", optional=True)
    sources = _templates(folder, settings, template_file)
    if (source := sources.get("default")) is None:
        lack = _refusing(f"this {family} checkpoint has no chat template; give --chat-template")
        render = _OWN_RENDERERS.get(family, lack)
        return ChatRenderer(format_for(family, ""), render, render)
    tool_source = sources.get("tool_use", source)
    form = format_for(family, tool_source)
    try:
        templates = {text: Template(text, settings, form) for text in {source, tool_source}}
    except jinja2.TemplateSyntaxError as error:
        complaint = f"the chat template is not valid at line {error.lineno}: {error.message}"
        if template_file:
            raise ConfigError(complaint) from None
        refuse = _refusing(complaint)  # text and tokens can still be served
        return ChatRenderer(form, refuse, refuse)
    traits = form.think_close in source, "developer" in source
    return ChatRenderer(form, templates[source], templates[tool_source], *traits)


def _templates(folder: Path, settings: Mapping[str, Any], asked: str | None) -> dict[str, str]:
    """By name."""
    file = Path(asked) if asked else folder / "chat_template.jinja"
    if asked or file.exists():
        try:
            return {"default": file.read_text(encoding="utf-8-sig")}
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot read the chat template {file}: {error}") from None
    given = settings.get("chat_template")
    if isinstance(given, list):
        return {entry["name"]: entry["template"] for entry in given}
    return {"default": given} if given else {}


def _refusing(reason: str) -> Render:
    def refuse(*_: object) -> NoReturn:
        raise ChatError(reason)

    return refuse
