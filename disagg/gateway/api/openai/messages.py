"""Request models for chat messages and tools."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, TypeAdapter, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError

from disagg.gateway.api.body import Body, Items
from disagg.gateway.chat import json_text
from disagg.v1 import inference_pb2 as pb


def _only(*supported: str) -> AfterValidator:
    def check(kind: str) -> str:
        if kind not in supported:
            raise ValueError(f"is {kind:.40}, and only {supported[0]} is supported")
        return kind

    return AfterValidator(check)


def _unsupported(value: Any) -> None:
    if value:
        raise PydanticCustomError("unsupported_parameter", "is not supported")


Unsupported = Annotated[Any, AfterValidator(_unsupported)]


class Function(Body):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    arguments: Any = ""  # in a call; some clients send an object


class Tool(Body):
    """A tool's definition, a call to it, or its name in `tool_choice`."""

    type: Annotated[str, _only("function")] = "function"
    id: str = ""
    function: Function

    def definition(self) -> pb.Tool:
        tool = pb.Tool(**self.function.model_dump(include={"name", "description", "strict"}))
        if self.function.parameters is not None:
            tool.parameters = json_text.dumps(self.function.parameters)
        return tool

    def call(self) -> pb.ToolCall:
        arguments = self.function.arguments or ""
        text = arguments if isinstance(arguments, str) else json_text.dumps(arguments)
        return pb.ToolCall(id=self.id, name=self.function.name, arguments=text)


class ContentPart(Body):
    type: Annotated[str, _only("text", "refusal")]
    text: str | None = Field(None, validate_default=True)
    refusal: str | None = Field(None, validate_default=True)

    @field_validator("text", "refusal")
    @classmethod
    def _required_by_type(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value is None and info.field_name == info.data.get("type"):
            raise ValueError("is required")
        return value


_PARTS = TypeAdapter(Items[ContentPart])


class Message(Body):
    """A chat message. Unknown fields are ignored: clients send back what other servers added."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    audio: Unsupported = None
    function_call: Unsupported = None
    tools: Unsupported = None
    partial: Unsupported = None
    prefix: Unsupported = None
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Items[Tool] = Field(default_factory=list)
    tool_call_id: str = ""
    content: str | None = Field(None, validate_default=True)

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, value: Any, info: ValidationInfo) -> str | None:
        if isinstance(value, list):
            return "".join(getattr(part, part.type) for part in _PARTS.validate_python(value))
        if isinstance(value, str) or (value is None and info.data.get("role") == "assistant"):
            return value
        raise ValueError("must be a string or a list of parts")

    def to_proto(self) -> pb.ChatMessage:
        return pb.ChatMessage(
            role=self.role,
            name=self.name,
            content=self.content,
            reasoning=self.reasoning_content or self.reasoning,
            tool_calls=map(Tool.call, self.tool_calls),
            tool_call_id=self.tool_call_id,
        )
