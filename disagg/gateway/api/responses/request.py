"""The request model of /v1/responses, and its translation to a GenerateRequest."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr, field_validator

from disagg.gateway.api.body import UNSUPPORTED, Count, Items
from disagg.gateway.api.content import refuse_attachments
from disagg.gateway.api.errors import ApiError
from disagg.gateway.api.openai.requests import (
    TOOL_CHOICES,
    BaseChatRequest,
    Batch,
    OutputFormat,
    Reasoning,
)
from disagg.gateway.api.responses.items import STATELESS, InputItem, Item
from disagg.gateway.api.responses.tools import Tool, Toolbox, flat_name, is_hosted
from disagg.gateway.api.responses.writer import ResponseWriter
from disagg.gateway.api.tolerance import Tolerant, Unsupported, log_ignored, refused
from disagg.gateway.api.transcript import Transcript
from disagg.v1 import inference_pb2 as pb

_Stateful = Annotated[Any, refused(STATELESS)]


class ToolName(Tolerant):
    type: str
    name: str = ""
    namespace: str = ""

    def flat(self) -> str:
        return flat_name(self.name or self.type, self.namespace)


class ToolChoice(ToolName):
    """One tool, or with the type `allowed_tools` a subset of them."""

    mode: Literal["auto", "required"] = "auto"
    tools: Items[ToolName] = Field([])


class TextConfig(Tolerant):
    format: OutputFormat = OutputFormat(type="text", schema=None)


class ResponsesRequest(BaseChatRequest):
    """The body of POST /v1/responses and of POST /v1/responses/input_tokens."""

    PARAMS = BaseChatRequest.PARAMS | {
        **dict.fromkeys(("chat", "chat.messages", "prompt"), "input"),
        "json_schema": "text.format",
    }

    n: Literal[1] = 1
    previous_response_id: _Stateful = None
    conversation: _Stateful = None
    prompt: _Stateful = None
    background: Unsupported = None
    top_logprobs: Unsupported = None
    instructions: str | None = None
    input: Items[InputItem] = Field([])
    max_output_tokens: Count | None = Field(None, ge=1)
    tools: Items[Tool] = Field([])
    tool_choice: str | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextConfig = TextConfig()
    include: Items[str] = Field([])
    _toolbox: Toolbox = PrivateAttr(default_factory=Toolbox)

    @field_validator("input", mode="before")
    @classmethod
    def _string_as_message(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _mode_or_tools(cls, choice: Any) -> str | ToolChoice:
        if not isinstance(choice, dict) and str(choice) not in TOOL_CHOICES:
            raise ValueError(f"must be {', '.join(TOOL_CHOICES)} or a tool")
        return ToolChoice.model_validate(choice) if isinstance(choice, dict) else choice

    def writer(self, model: str) -> ResponseWriter:
        """Call it after `batch`, which collects the tools."""
        encrypts = "reasoning.encrypted_content" in self.include
        return ResponseWriter(model, self._settings(), self._toolbox.callees, encrypts)

    def _batch(self) -> Batch:
        if (logprobs := "message.output_text.logprobs") in self.include:
            raise ApiError(f"include cannot have {logprobs}", "include", code=UNSUPPORTED)
        self.max_tokens = self.max_output_tokens or self.max_tokens
        return super()._batch()

    def _prompts(self) -> Iterator[pb.GenerateRequest]:
        refuse_attachments(self.input, "input")
        transcript, reasoning = Transcript(), self.reasoning
        transcript.add_text("system", self.instructions or "")
        self._toolbox.add(self.tools)
        for item in self.input:
            if isinstance(item, Item):
                item.add_to(transcript, self._toolbox)
            else:
                log_ignored("item", item.type)
        request = self._chat_request(
            messages=transcript.messages(),
            **self._tools(),
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=self._template_kwargs(reasoning.enabled, reasoning.effort),
        )
        request.json_schema = self.text.format.schema_text("text.format")
        yield request

    def _tools(self) -> dict[str, Any]:
        """The fields of a Chat that say which tools the model may call."""
        choice, tools = self.tool_choice, self._toolbox.definitions
        if isinstance(choice, str):
            return dict(tools=tools.values(), tool_choice=TOOL_CHOICES[choice])
        if choice.type != "allowed_tools":
            required = dict(tool_choice=pb.TOOL_CHOICE_REQUIRED, required_tool=choice.flat())
            return dict(required, tools=tools.values())
        names = set(map(ToolName.flat, choice.tools))
        allowed = [tool for name, tool in tools.items() if name in names]
        return dict(tools=allowed, tool_choice=TOOL_CHOICES[choice.mode])

    def _settings(self) -> dict[str, Any]:
        """The options that a Response object repeats."""
        repeated = (
            "instructions",
            "max_output_tokens",
            "parallel_tool_calls",
            "temperature",
            "top_p",
        )
        given = partial(Tolerant.model_dump, exclude_unset=True, exclude_none=True, by_alias=True)
        choice = self.tool_choice
        return {name: getattr(self, name) for name in repeated} | dict(
            tools=[given(tool) for tool in self.tools if not is_hosted(tool)],
            tool_choice=choice if isinstance(choice, str) else given(choice),
            text={"format": given(self.text.format)},
            reasoning={"effort": self.reasoning.effort, "summary": None},
        )
