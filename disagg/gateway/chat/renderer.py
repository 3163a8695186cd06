"""Selects a model's chat template, and renders messages into a prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import jinja2

from disagg.common import hub
from disagg.common.errors import ConfigError
from disagg.gateway.chat.formats import conversation, deepseek_v32, format_for, kimi_k2, kimi_k3
from disagg.gateway.chat.formats.base import ReplyFormat
from disagg.gateway.chat.formats.conversation import ChatError, Messages, Render, Tools
from disagg.gateway.chat.formats.prompt_code import PromptCode
from disagg.gateway.chat.formats.template import Template
from disagg.tokenizer.tokenizer import Piece

RESERVED_VARIABLES = "messages", "tools", "add_generation_prompt", "continue_final_message"

_BUILT_IN_RENDERERS = {"deepseek_v32": deepseek_v32.renderer, "kimi_k3": kimi_k3.renderer}


@dataclass(frozen=True)
class ChatRenderer:
    fmt: ReplyFormat
    plain: Render
    with_tools: Render
    may_think: bool = False  # even if the prompt has not opened the reasoning
    knows_developer: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of the template's variables

    def __call__(
        self, messages: Messages, tools: Tools = (), variables: Mapping[str, Any] | None = None
    ) -> str | list[Piece]:
        if not self.knows_developer:
            messages = [
                {**m, "role": "system"} if m["role"] == "developer" else m for m in messages
            ]
        messages = conversation.with_results_in_order(messages)
        if self.fmt.bare:
            messages = conversation.with_one_call_each(messages)
        if self.fmt.numbers_calls:
            messages = conversation.with_numbered_calls(messages)
        variables = _with_both_names(self.defaults) | _with_both_names(variables or {})
        return (self.with_tools if tools else self.plain)(messages, tools, variables)


def _with_both_names(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Families differ in what they call the switch for reasoning."""
    names = "thinking", "enable_thinking"
    implied = {n: variables[given] for given in names if given in variables for n in names}
    return {**implied, **variables}


def renderer_for(
    family: str,
    folder: Path,
    template_file: str | None,
    fmt: ReplyFormat | None = None,
    trust_remote_code: bool = False,
) -> ChatRenderer:
    """Uses --chat-template, else the checkpoint's template, else a built-in renderer."""
    settings = hub.read_json(folder / "tokenizer_config.json", optional=True)
    sources = _templates(folder, settings, template_file)
    code = PromptCode(folder, trust_remote_code)
    if (source := sources.get("default")) is None:
        if code.source(hub.KIMI_K3_ENCODER) is not None:  # its text model alone is a kimi_linear
            family = "kimi_k3"
        missing = _refusing(f"this {family} checkpoint has no chat template; give --chat-template")
        render = _BUILT_IN_RENDERERS[family](code) if family in _BUILT_IN_RENDERERS else missing
        return ChatRenderer(fmt or format_for(family, ""), render, render)
    tool_source = sources.get("tool_use", source)
    fmt = fmt or format_for(family, tool_source)

    def unusable(problem: str) -> ChatRenderer:
        if template_file:
            raise ConfigError(f"the chat template {problem}") from None
        refuse = _refusing(f"the chat template {problem}")  # text and tokens can still be served
        return ChatRenderer(fmt, refuse, refuse)

    if not (source.strip() and tool_source.strip()):
        return unusable("is empty")
    try:
        templates = {text: Template(text, settings, fmt) for text in {source, tool_source}}
    except jinja2.TemplateSyntaxError as error:
        return unusable(f"is not valid at line {error.lineno}: {error.message}")
    traits = fmt.think_close in source, "developer" in source
    with_tools = kimi_k2.with_tools_prepared(templates[tool_source], tool_source, code)
    return ChatRenderer(fmt, templates[source], with_tools, *traits)


def _templates(folder: Path, settings: Mapping[str, Any], override: str | None) -> dict[str, str]:
    """A checkpoint's chat templates by name, or the one in the file `override`."""
    file = Path(override) if override else folder / "chat_template.jinja"
    if override or file.exists():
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
