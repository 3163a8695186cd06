"""Renders a conversation as the text that a model was trained on."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from disagg import hub
from disagg.errors import ConfigError


class ChatError(Exception):
    """This conversation cannot be rendered."""


Messages = Sequence[Mapping[str, str]]
ChatRenderer = Callable[[Messages], str]


def renderer_for(family: str, folder: Path, template_file: str | None) -> ChatRenderer:
    """The template that was asked for, else the checkpoint's, else the family's own format."""
    settings = hub.read_json(folder / "tokenizer_config.json", optional=True)
    source = settings.get("chat_template")
    if isinstance(source, list):
        source = next((t["template"] for t in source if t["name"] == "default"), None)
    file = Path(template_file) if template_file else folder / "chat_template.jinja"
    if template_file or file.exists():
        try:
            source = file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot read the chat template {file}: {error}") from None
    if source is None:
        return _refusing(f"this {family} checkpoint has no chat template; give --chat-template")
    try:
        return _from_template(source, settings)
    except jinja2.TemplateSyntaxError as error:
        complaint = f"the chat template is not valid at line {error.lineno}: {error.message}"
        if template_file:
            raise ConfigError(complaint) from None
        return _refusing(complaint)  # text and tokens can still be served


def _from_template(source: str, settings: Mapping[str, Any]) -> ChatRenderer:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Jinja's own filter escapes HTML and sorts keys; templates are written for one that does not.
    environment.filters["tojson"] = lambda x, **kw: json.dumps(x, **{"ensure_ascii": False} | kw)
    variables = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    variables |= dict(raise_exception=_refuse, strftime_now=lambda f: datetime.now().strftime(f))
    template = environment.from_string(source, variables)

    def render(messages: Messages) -> str:
        try:
            return template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except ChatError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise ChatError(f"the chat template failed: {error}") from None

    return render


def _refusing(reason: str) -> ChatRenderer:
    return lambda messages: _refuse(reason)


def _refuse(reason: str) -> NoReturn:
    raise ChatError(reason)
