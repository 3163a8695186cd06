"""Chat renderer for Kimi-K3, whose checkpoint has Python code in place of a template.

That code writes the prompt if it may be run. If not, only chats that need none of its wording are
rendered here. The prompt is tokenized piece by piece, and client text is never a control piece.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from disagg.common.hub import KIMI_K3_ENCODER
from disagg.gateway.chat import json_text
from disagg.gateway.chat.formats.conversation import (
    Arguments,
    ChatError,
    Message,
    Messages,
    Render,
    Tools,
    calls_of,
)
from disagg.gateway.chat.formats.parameters import type_of
from disagg.gateway.chat.formats.prompt_code import PromptCode, refusal
from disagg.gateway.chat.formats.tagged_calls import CLOSE, OPEN, SEPARATOR, escape
from disagg.tokenizer.tokenizer import Piece

_END = Piece("<|end_of_msg|>", control=True)
# From the OpenAI API's names to the three that the model knows.
_EFFORTS = dict(minimal="low", low="low", medium="high", high="high", xhigh="max", max="max")
_STATED = "tool_choice", "response_format"  # each gets a system message


def renderer(code: PromptCode) -> Render:
    if obstacle := code.obstacle(KIMI_K3_ENCODER):
        return partial(_render, refusal("reasoning, tools or a response format", obstacle))
    return partial(_encode, code.function(KIMI_K3_ENCODER, "build_chat_segments"))


def _options(variables: Mapping[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Whether the model reasons, and what the prompt is to state. The defaults are those of the
    publisher's tokenizer."""
    asked = variables.get("thinking_effort", variables.get("reasoning_effort", "max"))
    thinking = bool(variables.get("thinking", asked != "none"))
    stated = {name: variables[name] for name in _STATED if variables.get(name)}
    if thinking and asked is not None:
        if not (effort := _EFFORTS.get(str(asked))):
            raise ChatError(f"the thinking effort must be one of {', '.join(_EFFORTS)}")
        stated["thinking_effort"] = effort
    return thinking, stated


def _encode(
    build: Callable[..., Any], messages: Messages, tools: Tools, variables: Mapping[str, Any]
) -> list[Piece]:
    thinking, stated = _options(variables)
    segments = build(
        list(map(_with_broken_calls_as_sent, messages)),
        tools=list(tools) or None,
        add_generation_prompt=True,
        thinking=thinking,
        **stated,
    )
    return [Piece(segment.text, segment.allow_special) for segment in segments]


def _with_broken_calls_as_sent(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        function = call["function"] | {"arguments": arguments.broken or arguments}
        calls.append(call | {"function": function})
    return {**message, "tool_calls": calls} if calls else message


def _render(
    refuse: Callable[[], object], messages: Messages, tools: Tools, variables: Mapping[str, Any]
) -> list[Piece]:
    (thinking, stated), pieces = _options(variables), list[Piece]()
    if tools or stated:
        refuse()
    names, answered = list[str](), 0
    for message in messages:
        role, body = message["role"], [Piece(message["content"])]
        about = {"name": message["name"]} if "name" in message else {}
        if role == "assistant":
            names, answered = [call.name for call in calls_of(message)], 0
            body = _reply(message, thinking)
        elif role == "tool":
            if not (name := names[answered] if answered < len(names) else message.get("name")):
                raise ChatError("a tool message answers no call of the assistant's before it")
            about, answered = {"tool": name, "index": answered + 1}, answered + 1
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
    for index, call in enumerate(message.get("tool_calls", ()), 1):
        function = call["function"]
        calls += _element(
            "call", _values(function["arguments"]), tool=function["name"], index=index
        )
    return pieces + (_element("tools", calls) if calls else [])


def _values(arguments: Arguments) -> list[Piece]:
    if arguments.broken:
        return _element("json", [Piece(arguments.broken)], type="object")
    pieces = list[Piece]()
    for key, value in arguments.items():
        text = value if isinstance(value, str) else json_text.dumps(value)
        pieces += _element("argument", [Piece(text)], key=key, type=type_of(value))
    return pieces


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
