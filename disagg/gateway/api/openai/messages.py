"""Request models for chat messages and tools."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from disagg.gateway.api.body import Items
from disagg.gateway.api.content import STRING_OR_PARTS, Part, text_of
from disagg.gateway.api.tolerance import Tolerant, Unsupported
from disagg.gateway.chat import json_text
from disagg.gateway.process import yield_gil
from disagg.v1 import inference_pb2 as pb


def _only_function(kind: str) -> str:
    if kind != "function":
        raise ValueError(f"is {kind:.40}, and only function is supported")
    return kind


class Function(Tolerant):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    arguments: Any = ""  # in a call; some clients send an object


class Tool(Tolerant):
    """A tool's definition, a call to it, or its name in `tool_choice`."""

    type: Annotated[str, AfterValidator(_only_function)] = "function"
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


class ChatPart(Part):
    """Some clients send an assistant's reasoning back among its content parts."""

    thinking: Any = None

    def is_reasoning(self) -> bool:
        return self.type in ("reasoning", "thinking", "redacted_thinking")

    def reasoning(self) -> str:
        return self.thinking if isinstance(self.thinking, str) else self.text or ""


Content = Annotated[Items[ChatPart], STRING_OR_PARTS]


class Message(Tolerant):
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
    content: Content | None = Field(None, validate_default=True)

    @field_validator("content")
    @classmethod
    def _required_by_role(cls, content: Content | None, info: ValidationInfo) -> Content | None:
        if content is None and info.data.get("role") != "assistant":
            raise ValueError("is required")
        return content

    def to_proto(self) -> pb.ChatMessage:
        parts = self.content or ()
        thoughts = (part.reasoning() for part in parts if part.is_reasoning())
        content = text_of(part for part in parts if not part.is_reasoning())
        message = pb.ChatMessage(
            role=self.role,
            name=self.name,
            content=content,
            reasoning=self.reasoning_content or self.reasoning or "".join(thoughts),
            tool_calls=map(Tool.call, self.tool_calls),
            tool_call_id=self.tool_call_id,
        )
        yield_gil(len(content))
        return message
