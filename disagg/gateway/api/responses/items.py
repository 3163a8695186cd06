"""Request models for the Responses API's input items."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator
from pydantic_core import PydanticCustomError

from disagg.gateway.api import opaque_reasoning
from disagg.gateway.api.body import UNSUPPORTED, Body, Items
from disagg.gateway.api.content import Content, text_of
from disagg.gateway.api.responses.tools import TOOL_SEARCH, Tool, Toolbox, flat_name
from disagg.gateway.api.tolerance import Ignored, Tolerant, by_type
from disagg.gateway.api.transcript import Transcript
from disagg.gateway.chat import json_text

STATELESS = "nothing is stored here, so set store to false and send the whole conversation as input"


class Item(Tolerant):
    type: str = "message"
    id: str = ""
    status: str = ""

    def add_to(self, transcript: Transcript, toolbox: Toolbox) -> None:
        raise NotImplementedError


class MessageItem(Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def add_to(self, transcript: Transcript, toolbox: Toolbox) -> None:
        transcript.add_text(self.role, text_of(self.content))


class ReasoningItem(Item):
    content: Content = Field([])
    encrypted_content: str = ""
    summary: Content = Field([])

    def add_to(self, transcript: Transcript, toolbox: Toolbox) -> None:
        text = text_of(self.content) or opaque_reasoning.decode(self.encrypted_content)
        transcript.add_reasoning(text or text_of(self.summary))


class FunctionCall(Item):
    call_id: str
    name: str = Field(min_length=1)
    namespace: str = ""
    arguments: Any = ""  # some clients send an object

    def add_to(self, transcript: Transcript, toolbox: Toolbox) -> None:
        given = self.arguments
        arguments = given if isinstance(given, str) else json_text.dumps(given)
        transcript.add_call(self.call_id, flat_name(self.name, self.namespace), arguments)


class CustomToolCall(FunctionCall):
    input: str

    def add_to(self, transcript: Transcript, toolbox: Toolbox) -> None:
        self.arguments = {"input": self.input}
        super().add_to(transcript, toolbox)


class CallOutput(Item):
    call_id: str = ""
    output: Content

    def add_to(self, transcript: Transcript, toolbox: Toolbox) -> None:
        transcript.add_result(self.call_id, text_of(self.output))


class ToolSearchCall(FunctionCall):
    call_id: str = ""  # a hosted search has none
    name: str = TOOL_SEARCH

    def add_to(self, transcript: Transcript, toolbox: Toolbox) -> None:
        if self.call_id:
            super().add_to(transcript, toolbox)


class MoreTools(Item):
    """Tools that the client adds in mid-conversation, perhaps as a tool search's result."""

    call_id: str = ""
    tools: Items[Tool]

    def add_to(self, transcript: Transcript, toolbox: Toolbox) -> None:
        names = ", ".join(toolbox.add(self.tools)) or "none"
        if self.call_id:
            transcript.add_result(self.call_id, f"Tools found, which you can now call: {names}")


class Refused(Body):
    """An item that stands for part of the conversation, or changes the request."""

    type: str

    @field_validator("type")
    @classmethod
    def _refuse(cls, kind: str) -> None:
        advice = f": {STATELESS}" if kind == "item_reference" else ""
        raise PydanticCustomError(UNSUPPORTED, f"is {kind}, which is not supported{advice}")


_ITEMS: dict[str, type[Body]] = dict(
    message=MessageItem,
    reasoning=ReasoningItem,
    function_call=FunctionCall,
    function_call_output=CallOutput,
    custom_tool_call=CustomToolCall,
    custom_tool_call_output=CallOutput,
    tool_search_call=ToolSearchCall,
    tool_search_output=MoreTools,
    additional_tools=MoreTools,
    item_reference=Refused,
    compaction=Refused,
    compaction_trigger=Refused,
    configuration_update=Refused,
)
InputItem = Annotated[Item | Ignored, by_type(_ITEMS, Ignored, absent="message")]
