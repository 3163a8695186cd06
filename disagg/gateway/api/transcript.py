"""Builds chat messages from the items and blocks of the Responses and Messages APIs."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from disagg.v1 import inference_pb2 as pb


@dataclass
class _Message:
    role: str
    tool_call_id: str = ""
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[pb.ToolCall] = field(default_factory=list)


class Transcript:
    """Chat templates expect an assistant's reasoning, text and calls in one message, and many
    allow only one system message at the start. So both are merged."""

    def __init__(self) -> None:
        self._messages: list[_Message] = []

    def add_text(self, role: str, text: str) -> None:
        at_start = all(message.role == "system" for message in self._messages[:2])
        if role in ("system", "developer") and at_start:
            if text:
                self._continue("system").texts.append(text)
        elif role == "assistant":
            self._continue(role).texts.append(text)
        else:
            self._messages.append(_Message(role, texts=[text]))

    def add_reasoning(self, text: str) -> None:
        if text:
            self._continue("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        call = pb.ToolCall(id=call_id, name=name, arguments=arguments)
        self._continue("assistant").calls.append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self._messages.append(_Message("tool", call_id, [text]))

    def messages(self) -> Iterator[pb.ChatMessage]:
        for message in self._messages:
            yield pb.ChatMessage(
                role=message.role,
                content="\n\n".join(filter(None, message.texts)),
                reasoning="\n\n".join(message.reasoning),
                tool_calls=message.calls,
                tool_call_id=message.tool_call_id,
            )

    def _continue(self, role: str) -> _Message:
        if not self._messages or self._messages[-1].role != role:
            self._messages.append(_Message(role))
        return self._messages[-1]
