"""Request models for the Messages API's messages and content blocks."""

from typing import Annotated, Any, Literal

from pydantic import Field

from disagg.gateway.api import opaque_reasoning
from disagg.gateway.api.body import Items
from disagg.gateway.api.content import STRING_OR_PARTS, Content, Part, text_of
from disagg.gateway.api.tolerance import Tolerant, by_type, log_ignored
from disagg.gateway.api.transcript import Transcript
from disagg.gateway.chat import json_text


class Source(Tolerant):
    type: str
    data: str = ""
    content: Content = Field([])


class Document(Part):
    """A document. Only one given as text can be read; a PDF is an attachment."""

    source: Source
    title: str = ""
    context: str = ""

    def as_text(self) -> str | None:
        if self.source.type not in ("text", "content"):
            return None
        body = self.source.data or text_of(self.source.content)
        return "\n".join(filter(None, (self.title, self.context, body)))


class SearchResult(Part):
    title: str = ""
    source: str = ""
    content: Content

    def as_text(self) -> str:
        return "\n".join(filter(None, (self.title, self.source, text_of(self.content))))


class ToolReference(Part):
    """A tool search's result. Deferred tools are in the prompt from the start."""

    tool_name: str

    def as_text(self) -> str:
        return f"The tool {self.tool_name} is available."


_READABLE = dict(document=Document, search_result=SearchResult, tool_reference=ToolReference)
ResultContent = Annotated[Items[Annotated[Part, by_type(_READABLE, Part)]], STRING_OR_PARTS]


class Step(Part):
    """A block that is a step of the conversation, and no part of its message's text."""

    def as_text(self) -> str:
        return ""

    def add_to(self, transcript: Transcript) -> None:
        raise NotImplementedError


class ThinkingBlock(Step):
    thinking: str = ""
    signature: str = ""

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_reasoning(self.thinking or opaque_reasoning.decode(self.signature))


class ToolUse(Step):
    id: str
    name: str = Field(min_length=1)
    input: Any = Field({})

    def add_to(self, transcript: Transcript) -> None:
        arguments = self.input if isinstance(self.input, str) else json_text.dumps(self.input)
        transcript.add_call(self.id, self.name, arguments)


class ToolResult(Step):
    tool_use_id: str
    content: ResultContent = Field([])
    is_error: bool = False

    def add_to(self, transcript: Transcript) -> None:
        # No chat template has a place for the flag.
        transcript.add_result(self.tool_use_id, "Error: " * self.is_error + text_of(self.content))


_BLOCKS = _READABLE | dict(thinking=ThinkingBlock, tool_use=ToolUse, tool_result=ToolResult)


class Turn(Tolerant):
    """An entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Annotated[Part, by_type(_BLOCKS, Part)]], STRING_OR_PARTS]

    def add_to(self, transcript: Transcript) -> None:
        others = []
        for block in self.content:
            if isinstance(block, Step):
                block.add_to(transcript)
            elif self.role == "assistant" and block.as_text() is None:
                log_ignored("block", block.type)  # redacted thinking, or a server tool's use
            else:
                others.append(block)
        text = text_of(others)
        has_steps = len(others) < len(self.content)
        if text or (self.role == "user" and not has_steps):
            transcript.add_text(self.role, text)
