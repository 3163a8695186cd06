"""Chat renderer for Kimi-K3, whose checkpoint has no chat template.

The prompt is tokenized piece by piece, so that client text cannot become a control token.
"""

from collections.abc import Mapping
from typing import Any

from disagg.gateway.chat import json_text
from disagg.gateway.chat.formats.conversation import ChatError, Message, Messages, Tools, calls_of
from disagg.gateway.chat.formats.parameters import type_of
from disagg.gateway.chat.formats.tagged_calls import CLOSE, OPEN, SEPARATOR, escape
from disagg.tokenizer.tokenizer import Piece

_END = Piece("<|end_of_msg|>", control=True)
# From the OpenAI API's names to the three that the model knows.
_EFFORTS = dict(minimal="low", low="low", medium="high", high="high", xhigh="max", max="max")


def render(messages: Messages, tools: Tools, variables: Mapping[str, Any]) -> list[Piece]:
    """Renders the prompt. Reasoning is on by default."""
    thinking, pieces = bool(variables.get("thinking", True)), list[Piece]()
    if tools:
        listed = json_text.dumps(tools, separators=(",", ":"), sort_keys=True)
        text = f"# Tools\nYou can call these, each given in JSONSchema.\n\n```json\n{listed}\n```"
        pieces += _message([Piece(text)], role="system", type="tool-declare")
    if thinking and (asked := variables.get("thinking_effort", variables.get("reasoning_effort"))):
        if not (effort := _EFFORTS.get(str(asked))):
            raise ChatError(f"the thinking effort must be one of {', '.join(_EFFORTS)}")
        text = f"Think as much as `thinking_effort={effort}` calls for."
        pieces += _message([Piece(text)], role="system", type="thinking-effort")
    names, answered = list[str](), 0
    for message in messages:
        role, body = message["role"], [Piece(message["content"])]
        about = {"name": message["name"]} if "name" in message else {}
        if role == "assistant":
            names, answered = [call.name for call in calls_of(message)], 0
            body = _reply(message, thinking)
        elif role == "tool":
            if answered == len(names):
                raise ChatError("a tool message answers no call of the assistant's before it")
            about, answered = {"tool": names[answered], "index": answered + 1}, answered + 1
        elif role not in ("system", "user"):
            raise ChatError(f"this model knows no role {role[:40]!r}")
        pieces += _message(body, role=role, **about)
    pieces += _opening("message", role="assistant")
    return pieces + _opening("think" if thinking else "response")


def _reply(message: Message, thinking: bool) -> list[Piece]:
    thought = message.get("reasoning_content", "")
    pieces = _element("think", [Piece(thought if thought.strip() else "")]) if thinking else []
    pieces += _element("response", [Piece(message["content"])])
    calls = list[Piece]()
    for index, (name, arguments) in enumerate(calls_of(message), 1):
        values = list[Piece]()
        for key, value in arguments.items():
            text = value if isinstance(value, str) else json_text.dumps(value)
            values += _element("argument", [Piece(text)], key=key, type=type_of(value))
        calls += _element("call", values, tool=name, index=index)
    return pieces + (_element("tools", calls) if calls else [])


def _message(body: list[Piece], **attributes: object) -> list[Piece]:
    return [*_element("message", body, **attributes), _END]


def _element(tag: str, body: list[Piece], /, **attributes: object) -> list[Piece]:
    closing = Piece(CLOSE, control=True), Piece(tag), Piece(SEPARATOR, control=True)
    return [*_opening(tag, **attributes), *body, *closing]


def _opening(tag: str, /, **attributes: object) -> list[Piece]:
    texts = [tag]
    for name, value in attributes.items():
        texts += f" {name}", '="', escape(str(value)), '"'
    return [Piece(OPEN, control=True), *map(Piece, texts), Piece(SEPARATOR, control=True)]
