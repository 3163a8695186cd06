"""The request model of /v1/messages, and its translation to a GenerateRequest."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from disagg.gateway.api.anthropic.blocks import Turn
from disagg.gateway.api.anthropic.writer import MessageWriter
from disagg.gateway.api.body import Items
from disagg.gateway.api.content import Content, refuse_attachments, text_of
from disagg.gateway.api.errors import ApiError
from disagg.gateway.api.openai.requests import (
    TOOL_CHOICES,
    BaseChatRequest,
    Effort,
    OutputFormat,
)
from disagg.gateway.api.tolerance import Ignored, Tolerant, Unsupported, by_type, log_ignored
from disagg.gateway.api.transcript import Transcript
from disagg.gateway.chat import json_text
from disagg.v1 import inference_pb2 as pb

# Claude Code starts its system prompt with such a block. It differs from one request to the next,
# so nothing after it would be found in the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"


class ClientTool(Tolerant):
    type: str = "custom"
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: dict[str, Any] = Field({"type": "object", "properties": {}})
    strict: bool | None = None

    def definition(self) -> pb.Tool:
        fields = self.model_dump(include={"name", "description", "strict"})
        return pb.Tool(**fields, parameters=json_text.dumps(self.input_schema))


_Tool = Annotated[ClientTool | Ignored, by_type({"custom": ClientTool}, Ignored, absent="custom")]


class ToolChoice(Tolerant):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Tolerant):
    type: str = "disabled"
    display: str = "summarized"


class OutputConfig(Tolerant):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(BaseChatRequest):
    """The body of POST /v1/messages and of POST /v1/messages/count_tokens."""

    PARAMS = BaseChatRequest.PARAMS | {
        "json_schema": "output_config.format",
        "stopping.stop": "stop_sequences",
    }

    n: Literal[1] = 1
    system: Content = Field([])
    messages: Items[Turn]
    stop_sequences: Items[str] = Field([])
    tools: Items[_Tool] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # output_config.format's name while it was in beta
    compaction: Unsupported = None
    resumption: Unsupported = None
    thread: Unsupported = None

    def writer(self, model: str) -> MessageWriter:
        return MessageWriter(model, bool(self.thinking and self.thinking.display == "omitted"))

    def _prompts(self) -> Iterator[pb.GenerateRequest]:
        choice, effort = self.tool_choice, self.output_config.effort
        if choice.type == "tool" and not choice.name:
            raise ApiError("tool_choice.name is required", "tool_choice.name")
        messages = self._messages()
        # In this API a model thinks only when it is asked to.
        thinks = self.thinking.type != "disabled" if self.thinking else effort not in (None, "none")
        request = self._chat_request(
            messages=messages,
            tools=self._tools(),
            tool_choice=TOOL_CHOICES.get(choice.type, pb.TOOL_CHOICE_REQUIRED),
            required_tool=choice.name if choice.type == "tool" else "",
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=bool(messages) and messages[-1].role == "assistant",
            template_kwargs=self._template_kwargs(thinks, effort),
        )
        request.stopping.stop.extend(self.stop_sequences)
        if output := self.output_config.format or self.output_format:
            request.json_schema = output.schema_text("output_config.format")
        yield request

    def _messages(self) -> list[pb.ChatMessage]:
        if not self.messages:
            raise ApiError("messages is empty", "messages")
        refuse_attachments(self.messages, "messages")
        transcript = Transcript()
        system = (part for part in self.system if not (part.text or "").startswith(_BILLING_HEADER))
        transcript.add_text("system", text_of(system))
        for turn in self.messages:
            turn.add_to(transcript)
        return list(transcript.messages())

    def _tools(self) -> Iterator[pb.Tool]:
        for tool in self.tools:
            if isinstance(tool, ClientTool):
                yield tool.definition()
            else:
                log_ignored("tool", tool.type)
