"""Builds a request's prompt text, its structured-output grammar and its reply parser."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from disagg.gateway.chat import json_text
from disagg.gateway.chat.formats.base import NAME
from disagg.gateway.chat.formats.conversation import ChatError, Message
from disagg.gateway.chat.formats.parameters import arguments_schema
from disagg.gateway.chat.formats.template import Arguments
from disagg.gateway.chat.grammars import schemas
from disagg.gateway.chat.grammars.constraints import Constraint, has_constraint, read_constraint
from disagg.gateway.chat.grammars.reply_grammar import Thinking, ToolSpec, reply_grammar
from disagg.gateway.chat.grammars.schemas import Schema, SchemaError
from disagg.gateway.chat.renderer import RESERVED_VARIABLES
from disagg.gateway.chat.reply_parser import ReplyParser
from disagg.gateway.errors import FieldError
from disagg.gateway.model_info import ModelInfo
from disagg.tokenizer.tokenizer import Piece, Tokenizer
from disagg.v1 import inference_pb2 as pb

MAX_TOOLS, MAX_TOOL_NAME_LENGTH = 1024, 256


class Prompt(NamedTuple):
    text: str
    pieces: list[Piece] | None = None  # if it is to be tokenized as these
    grammar: str = ""
    parser: ReplyParser | None = None
    banned: tuple[int, ...] = ()


def text_prompt(request: pb.GenerateRequest) -> Prompt:
    schema = _content_schema(request)
    return Prompt(request.text, grammar="" if schema is None else _content_grammar(schema))


def chat_prompt(request: pb.GenerateRequest, model_info: ModelInfo, tokenizer: Tokenizer) -> Prompt:
    chat, fmt = request.chat, model_info.render_chat.fmt
    tools = _tools(chat)
    with _as_field_error("chat"):
        rendered = model_info.render_chat(_messages(chat), tools, _variables(chat))
    text = rendered if isinstance(rendered, str) else "".join(piece.text for piece in rendered)
    prompt = Prompt(text, None if isinstance(rendered, str) else rendered)
    if not (chat.parse_reply or tools or request.json_schema or has_constraint(request)):
        return prompt
    if tools and chat.tool_choice == pb.TOOL_CHOICE_NONE:
        first, *rest = tokenizer.split(fmt.calls_open)
        banned = (first,) if isinstance(first, int) and not rest else ()
        prompt, tools = prompt._replace(banned=banned), []
    parameters = {t["function"]["name"]: t["function"].get("parameters", {}) for t in tools}
    one_call = bool(chat.required_tool) or (
        chat.HasField("parallel_tool_calls") and not chat.parallel_tool_calls
    )
    thinking = _thinking(text, model_info)
    grammar = _grammar(request, model_info, tokenizer, thinking, parameters, one_call)
    parser = ReplyParser(fmt, parameters, thinking == "open", one_call, bool(grammar))
    return prompt._replace(grammar=grammar, parser=parser)


def _thinking(text: str, model_info: ModelInfo) -> Thinking:
    fmt, ending = model_info.render_chat.fmt, text[-256:].rstrip()
    if ending.endswith(fmt.think_open):
        return "open"
    closed = ending.endswith((fmt.think_close, *fmt.wrappers))
    return "allowed" if model_info.render_chat.may_think and not closed else "off"


def _grammar(
    request: pb.GenerateRequest,
    model_info: ModelInfo,
    tokenizer: Tokenizer,
    thinking: Thinking,
    parameters: dict[str, Schema],
    one_call: bool,
) -> str:
    chat, schema = request.chat, _content_schema(request)
    forced = chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    tools = [t for t in chat.tools if t.name in parameters and chat.required_tool in ("", t.name)]
    if not (forced or schema is not None or any(tool.strict for tool in tools)):
        return ""
    content: Schema | Constraint | Literal["any", "none"]
    content = "none" if forced else "any" if schema is None else schema
    if schema is not None and tools:
        _content_grammar(schema)  # alone first, so that its errors do not name the tools
    with _as_field_error("chat.tools" if tools else "json_schema"):
        schemas.check_size(*(tool.parameters for tool in tools))
        specs = [ToolSpec(t.name, arguments_schema(parameters[t.name]), t.strict) for t in tools]
        fmt = model_info.render_chat.fmt
        grammar = reply_grammar(fmt, tokenizer, thinking, content, specs, one_call)
        schemas.check_grammar(grammar)
    return grammar


def _content_schema(request: pb.GenerateRequest) -> Schema | Constraint | None:
    if has_constraint(request):
        return read_constraint(request)
    if not request.json_schema:
        return None
    with _as_field_error("json_schema"):
        schemas.check_size(request.json_schema)
    return _object("json_schema", request.json_schema)


def _content_grammar(schema: Schema | Constraint) -> str:
    if isinstance(schema, Constraint):
        return schema.lark
    with _as_field_error("json_schema"):
        schemas.check_grammar(grammar := "start: " + schemas.json_rule(schema))
    return grammar


@contextmanager
def _as_field_error(field: str) -> Iterator[None]:
    try:
        yield
    except (ChatError, SchemaError) as error:
        raise FieldError(field, f": {error}") from None


def _messages(chat: pb.Chat) -> list[Message]:
    messages = list[Message]()
    for n, given in enumerate(chat.messages):
        others = dict(
            name=given.name,
            reasoning_content=given.reasoning,
            tool_call_id=given.tool_call_id,
            tool_calls=[_call(n, call) for call in given.tool_calls],
        )
        present = {key: value for key, value in others.items() if value}
        messages.append({"role": given.role, "content": given.content, **present})
    return messages


def _call(index: int, call: pb.ToolCall) -> dict[str, Any]:
    text, where = call.arguments.strip() or "{}", f"[{index}].tool_calls: arguments "
    arguments = Arguments(_object("chat.messages", text, where))
    return dict(id=call.id, type="function", function=dict(name=call.name, arguments=arguments))


def _tools(chat: pb.Chat) -> list[dict[str, Any]]:
    if len(chat.tools) > MAX_TOOLS:
        raise FieldError("chat.tools", f"has {len(chat.tools)} tools; the limit is {MAX_TOOLS}")
    functions = dict[str, dict[str, Any]]()
    for n, tool in enumerate(chat.tools):
        if len(tool.name) > MAX_TOOL_NAME_LENGTH or not re.fullmatch(NAME, tool.name):
            raise FieldError(
                "chat.tools",
                f"[{n}]: a name is 1 to {MAX_TOOL_NAME_LENGTH} letters, digits or _-.:/",
            )
        if tool.name in functions:
            raise FieldError("chat.tools", f"has {tool.name} twice")
        function = functions[tool.name] = {field.name: value for field, value in tool.ListFields()}
        if tool.parameters:
            function["parameters"] = _object("chat.tools", tool.parameters, f"[{n}]: parameters ")
    forced = chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    if chat.tool_choice not in pb.ToolChoice.values() or (chat.required_tool and not forced):
        raise FieldError(
            "chat.tool_choice", "must be a known one, and REQUIRED with a required_tool"
        )
    if forced and not functions:
        raise FieldError("chat.tool_choice", "requires a call, but there are no tools")
    if chat.required_tool and chat.required_tool not in functions:
        raise FieldError(
            "chat.tool_choice", f"names {chat.required_tool[:80]}, which is not a tool"
        )
    return [{"type": "function", "function": function} for function in functions.values()]


def _variables(chat: pb.Chat) -> dict[str, Any]:
    variables = _object("chat.template_kwargs", chat.template_kwargs or "{}")
    if taken := [name for name in RESERVED_VARIABLES if name in variables]:
        raise FieldError("chat.template_kwargs", f"cannot set {taken[0]}")
    return variables


def _object(field: str, text: str, where: str = "") -> dict[str, Any]:
    try:
        return json_text.loads_object(text)
    except ValueError as error:
        raise FieldError(field, f"{where}must be a JSON object: {error}") from None
