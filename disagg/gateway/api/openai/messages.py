"""The conversation and the tools of a chat request."""

from disagg.gateway.api.openai.fields import Fields
from disagg.gateway.chat import json_text
from disagg.v1 import inference_pb2 as pb

_ROLES = "system", "developer", "user", "assistant", "tool"
_CHOICES = dict(
    auto=pb.TOOL_CHOICE_UNSPECIFIED, none=pb.TOOL_CHOICE_NONE, required=pb.TOOL_CHOICE_REQUIRED
)
_EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"


def read_chat(body: Fields) -> pb.Chat:
    chat = pb.Chat(
        messages=map(_message, body.each("messages", body.need("messages", list))),
        tools=map(_tool, body.objects("tools")),
        parallel_tool_calls=body.get("parallel_tool_calls", bool),
        template_kwargs=_template_kwargs(body),
        parse_reply=True,
    )
    if isinstance(choice := body.any("tool_choice"), dict):
        chat.tool_choice = pb.TOOL_CHOICE_REQUIRED
        chat.required_tool = _name(_function(Fields(choice, "tool_choice")))
    elif choice is not None:
        if str(choice) not in _CHOICES:
            raise body.error("tool_choice", f"must be {', '.join(_CHOICES)} or a function")
        chat.tool_choice = _CHOICES[choice]
    return chat


def _message(fields: Fields) -> pb.ChatMessage:
    """Clients send replies back with all that some server put in them, so the rest is let be."""
    if (role := fields.need("role", str)) not in _ROLES:
        raise fields.error("role", f"must be one of {', '.join(_ROLES)}")
    for name in ("audio", "function_call", "tools", "partial", "prefix"):
        if fields.any(name):
            raise fields.error(name, "is not supported", "unsupported_parameter")
    message = pb.ChatMessage(
        role=role,
        name=fields.get("name", str),
        reasoning=fields.get("reasoning_content", str) or fields.get("reasoning", str),
        tool_calls=map(_call, fields.objects("tool_calls")),
        tool_call_id=fields.get("tool_call_id", str),
    )
    content = fields.any("content")
    if isinstance(content, list):
        message.content = "".join(map(_text, fields.each("content", content)))
    elif isinstance(content, str):
        message.content = content
    elif content is not None or role != "assistant":
        raise fields.error("content", "must be a string or a list of parts")
    return message


def _text(part: Fields) -> str:
    if (kind := part.need("type", str)) not in ("text", "refusal"):
        raise part.error("type", f"is {kind[:40]}, and only text is supported")
    return part.need(kind, str)


def _call(fields: Fields) -> pb.ToolCall:
    function = _function(fields)
    arguments = function.any("arguments") or ""
    return pb.ToolCall(
        id=fields.get("id", str),
        name=_name(function),
        arguments=arguments if isinstance(arguments, str) else json_text.dumps(arguments),
    )


def _tool(fields: Fields) -> pb.Tool:
    function = _function(fields)
    parameters = function.get("parameters", dict)
    return pb.Tool(
        name=_name(function),
        description=function.get("description", str),
        parameters=None if parameters is None else json_text.dumps(parameters),
        strict=function.get("strict", bool),
    )


def _function(fields: Fields) -> Fields:
    if (kind := fields.get("type", str)) not in (None, "function"):
        raise fields.error("type", f"is {kind:.40}, and only function is supported")
    return fields.object("function")


def _name(function: Fields) -> str:
    if not (name := function.need("name", str)):
        raise function.error("name", "is empty")
    return name


def _template_kwargs(body: Fields) -> str:
    """The hosted APIs' switches for reasoning are variables of the template here."""
    variables = body.get("chat_template_kwargs", dict) or {}
    thinking = body.get("enable_thinking", bool)
    if (effort := body.get("reasoning_effort", str)) is not None:
        if effort not in _EFFORTS:
            raise body.error("reasoning_effort", f"must be one of {', '.join(_EFFORTS)}")
        variables.setdefault("reasoning_effort", effort)
        thinking = effort != "none"
    if (given := body.get("thinking", dict)) is not None:
        switch = Fields(given, "thinking")
        if (kind := switch.need("type", str)) not in ("enabled", "disabled"):
            raise switch.error("type", "must be enabled or disabled")
        if (clear := switch.get("clear_thinking", bool)) is not None:
            variables.setdefault("clear_thinking", clear)
        switch.refuse_the_rest((), {})
        thinking = kind == "enabled"
    if thinking is not None and "thinking" not in variables:
        variables.setdefault("enable_thinking", thinking)
    return json_text.dumps(variables) if variables else ""
