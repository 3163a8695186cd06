"""Builds a request's prompt text, its structured-output grammar and its reply parser."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from disagg.gateway.chat import json_text
from disagg.gateway.chat.client_text import (
    CUT,
    before_cut,
    escaped,
    escaped_message,
    unfinished_reasoning,
)
from disagg.gateway.chat.formats.base import NAME, ReplyFormat
from disagg.gateway.chat.formats.conversation import Arguments, ChatError, Message, Tools
from disagg.gateway.chat.formats.parameters import arguments_schema, without_nulls
from disagg.gateway.chat.grammars import schemas
from disagg.gateway.chat.grammars.constraints import Constraint, has_constraint, read_constraint
from disagg.gateway.chat.grammars.reply_grammar import Thinking, ToolSpec, reply_grammar
from disagg.gateway.chat.grammars.schemas import Schema, SchemaError
from disagg.gateway.chat.renderer import RESERVED_VARIABLES, ChatRenderer
from disagg.gateway.chat.reply_parser import ParserOptions, ReplyParser
from disagg.gateway.errors import FieldError
from disagg.gateway.model_info import ModelInfo
from disagg.gateway.process import before_long_text, yield_gil
from disagg.tokenizer.control_tokens import ControlTokens, unescape
from disagg.tokenizer.tokenizer import Piece, Tokenizer
from disagg.v1 import inference_pb2 as pb

MAX_TOOLS, MAX_TOOL_NAME_LENGTH = 1024, 256
MAX_SPELLED_CONTROL_TOKENS = 100_000  # each is escaped, which takes time and memory
_TOOL_CHOICES = {pb.TOOL_CHOICE_NONE: "none", pb.TOOL_CHOICE_REQUIRED: "required"}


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
    chat, renderer = request.chat, model_info.render_chat
    tools, fmt = _tools(chat), renderer.fmt
    most = MAX_SPELLED_CONTROL_TOKENS
    if tokenizer.control.spelled_in(serialized := chat.SerializeToString(), most + 1) > most:
        raise FieldError("chat", f"spells more than {most} of the model's control tokens")
    size = len(serialized)
    del serialized
    before_long_text(size)
    shapes_content = bool(request.json_schema) or has_constraint(request)
    is_parsed = bool(chat.parse_reply or tools or shapes_content)
    schema = _content_schema(request)
    variables = _variables(chat) | _demands(chat, schema)
    with _as_field_error("chat"):
        pieces, thinking = _render(chat, tools, variables, renderer, tokenizer.control, is_parsed)
    prompt = Prompt("".join(unescape(piece.text) for piece in pieces), pieces)
    if not is_parsed:
        return prompt
    in_content = chat.continue_final_message and thinking != "open"
    if shapes_content and in_content and chat.messages[-1].content:
        detail = "cannot go with structured output, which would start again after that text"
        raise FieldError("chat.continue_final_message", detail)
    if tools and chat.tool_choice == pb.TOOL_CHOICE_NONE:
        first, *rest = tokenizer.split(fmt.calls_open)
        banned = (first,) if isinstance(first, int) and not rest else ()
        prompt, tools = prompt._replace(banned=banned), []
    parameters = {tool["function"]["name"]: _parameters(tool["function"]) for tool in tools}
    one_call = bool(chat.required_tool) or (
        chat.HasField("parallel_tool_calls") and not chat.parallel_tool_calls
    )
    grammar = _grammar(chat, schema, fmt, tokenizer, thinking, parameters, one_call)
    options = ParserOptions(
        parameters,
        start="reasoning" if thinking == "open" else "content" if in_content else "reply",
        continued=chat.continue_final_message,
        one_call=one_call,
        stream_calls=chat.stream_tool_calls,
        structured=bool(grammar),
        structured_content=shapes_content,
        strict={tool.name for tool in chat.tools if tool.strict},
    )
    return prompt._replace(grammar=grammar, parser=ReplyParser(fmt, options, tokenizer.control))


def _render(
    chat: pb.Chat,
    tools: Tools,
    variables: dict[str, Any],
    renderer: ChatRenderer,
    control: ControlTokens,
    is_parsed: bool,
) -> tuple[list[Piece], Thinking]:
    """The prompt, in which only the template has made control tokens, and how it leaves off."""
    fmt, given, thought = renderer.fmt, _messages(chat), None
    messages = [escaped_message(message, control, fmt, is_parsed) for message in given]
    before_long_text(size := sum(len(message["content"]) for message in messages))
    variables = escaped(variables, control)
    if chat.continue_final_message:
        if given[-1]["role"] != "assistant" or "tool_calls" in given[-1] or len(given) < 2:
            detail = "needs a conversation that ends with the assistant's message, without calls"
            raise FieldError("chat.continue_final_message", detail)
        if (thought := unfinished_reasoning(given[-1], fmt)) is None:
            messages[-1]["content"] += CUT
        else:
            del messages[-1]
            variables |= dict(thinking=True, enable_thinking=True)
    rendered = renderer(messages, escaped(tools, control), variables)
    yield_gil(size)
    pieces = [Piece(rendered, control=True)] if isinstance(rendered, str) else rendered
    if not chat.continue_final_message:
        return pieces, _thinking(pieces, renderer)
    if thought is None:
        return before_cut(pieces), "off"
    *pieces, last = pieces
    if (thinking := _thinking([*pieces, last], renderer)) == "off":
        raise FieldError("chat.continue_final_message", ": this model has no reasoning to continue")
    opening = "" if thinking == "open" else fmt.think_open
    thought = thought.lstrip() if last.text[-1:].isspace() and not opening else thought
    return [*pieces, Piece(last.text + opening + control.escape(thought), control=True)], "open"


def _thinking(pieces: list[Piece], renderer: ChatRenderer) -> Thinking:
    fmt, ending = renderer.fmt, "".join(piece.text[-256:] for piece in pieces[-8:]).rstrip()
    if ending.endswith(fmt.think_open):
        return "open"
    closed = ending.endswith((fmt.think_close, *fmt.wrappers))
    return "allowed" if renderer.may_think and not closed else "off"


def _parameters(function: dict[str, Any]) -> Schema:
    schema: Schema = function.get("parameters", {})
    return schema if function.get("strict") else without_nulls(schema)


def _grammar(
    chat: pb.Chat,
    schema: Schema | Constraint | None,
    fmt: ReplyFormat,
    tokenizer: Tokenizer,
    thinking: Thinking,
    parameters: dict[str, Schema],
    one_call: bool,
) -> str:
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
        raise FieldError(field, f": {unescape(str(error))}") from None


def _messages(chat: pb.Chat) -> list[Message]:
    messages = list[Message]()
    for given in chat.messages:
        others = dict(
            name=given.name,
            reasoning_content=given.reasoning,
            tool_call_id=given.tool_call_id,
            tool_calls=list(map(_call, given.tool_calls)),
        )
        present = {key: value for key, value in others.items() if value}
        messages.append({"role": given.role, "content": given.content, **present})
    return messages


def _call(call: pb.ToolCall) -> dict[str, Any]:
    function = dict(name=call.name, arguments=Arguments.parse(call.arguments))
    return dict(id=call.id, type="function", function=function)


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


def _demands(chat: pb.Chat, schema: Schema | Constraint | None) -> dict[str, Any]:
    """What the reply is held to, in the OpenAI API's form, for a prompt that states it."""
    demands = dict[str, Any]()
    if chat.required_tool:
        demands["tool_choice"] = {"type": "function", "function": {"name": chat.required_tool}}
    elif chat.tools and chat.tool_choice in _TOOL_CHOICES:
        demands["tool_choice"] = _TOOL_CHOICES[chat.tool_choice]
    if schema == {"type": "object"}:
        demands["response_format"] = {"type": "json_object"}
    elif isinstance(schema, dict):
        demands["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    return demands


def _object(field: str, text: str, where: str = "") -> dict[str, Any]:
    try:
        return json_text.loads_object(text)
    except ValueError as error:
        raise FieldError(field, f"{where}must be a JSON object: {error}") from None
