"""Splits a stream of GenerateResponses into blocks of reasoning, text and tool calls.

The Responses API calls these output items, and the Messages API content blocks. Both stream one at
a time, as a start, deltas and a stop."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from disagg.gateway.api.errors import ApiError
from disagg.gateway.chat import json_text
from disagg.v1 import inference_pb2 as pb

Json = dict[str, Any]
Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments


def whole_arguments(text: str) -> Json | None:
    """A call's arguments, or None if it is malformed or was cut short."""
    try:
        return json_text.loads_object(text)
    except ValueError:
        return None


class BlockWriter(ABC):
    """Writes one reply as an API's stream events, and as its non-streaming body."""

    def __init__(self, reply_id: str, model: str) -> None:
        self.id, self._model = reply_id, model
        self._usage, self._finish = pb.Usage(), pb.Finish()
        self._block: Block | None = None
        self._blocks, self._started = 0, False

    def push(self, response: pb.GenerateResponse) -> list[Json]:
        if response.HasField("prompt_usage"):
            self._usage = response.prompt_usage
        events, calls = self._start_once(), list(response.tool_call_deltas)
        # A response does not order its fields, but the open call's arguments must have come first.
        while self._block and calls and not calls[0].id:
            events += self._append(self._block, calls.pop(0).arguments)
        texts: dict[Kind, str] = {"reasoning": response.reasoning, "text": response.text}
        for kind, text in texts.items():
            if text:
                events += self._write(kind, text)
        for call in calls:
            events += self._write("call", call.arguments, call.id, call.name)
        if response.HasField("finish"):
            self._finish, self._usage = response.finish, response.finish.usage
            events += [*self._close_block(), *self._end_events()]
        return events

    def keepalive(self) -> list[Json]:
        """Events, not a comment: clients' idle timers count only events."""
        if self._finish.reason:
            return []
        return self._start_once() or [self._keepalive_event()]

    def _start_once(self) -> list[Json]:
        started, self._started = self._started, True
        return [] if started else list(self._start_events())

    def _write(self, kind: Kind, text: str, call_id: str = "", name: str = "") -> list[Json]:
        events = list[Json]()
        if not self._block or self._block.kind != kind or call_id:
            events += self._close_block()
            self._block = Block(kind, self._blocks, call_id, name)
            self._blocks += 1
            events += self._block_start_events(self._block)
        return events + self._append(self._block, text)

    def _append(self, block: Block, text: str) -> list[Json]:
        block.pieces.append(text)
        return list(self._delta_events(block, text)) if text else []

    def _close_block(self) -> list[Json]:
        block, self._block = self._block, None
        return list(self._block_stop_events(block, "".join(block.pieces))) if block else []

    @abstractmethod
    def body(self) -> Json:
        """The whole reply, once it has finished."""

    @abstractmethod
    def error_events(self, error: ApiError) -> list[Json]:
        """The last events of a stream that fails after it has begun."""

    @abstractmethod
    def _start_events(self) -> Iterable[Json]: ...

    @abstractmethod
    def _keepalive_event(self) -> Json: ...

    @abstractmethod
    def _block_start_events(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _delta_events(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def _block_stop_events(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def _end_events(self) -> Iterable[Json]: ...
