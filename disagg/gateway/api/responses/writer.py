"""Writes a reply as the Responses API's events, and as its Response object."""

import itertools
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from disagg.gateway.api import opaque_reasoning
from disagg.gateway.api.block_writer import Block, BlockWriter, Json, whole_arguments
from disagg.gateway.api.errors import ApiError
from disagg.gateway.api.responses.custom_input import CustomInput
from disagg.gateway.api.responses.tools import Callee
from disagg.v1 import inference_pb2 as pb

# Item types by block kind or tool type, and the prefixes of their ids.
_ITEM_TYPES = dict(
    reasoning=("reasoning", "rs"),
    text=("message", "msg"),
    function=("function_call", "fc"),
    custom=("custom_tool_call", "ctc"),
    tool_search=("tool_search_call", "tsc"),
)
# For the item types that stream: the name of their delta and done events, and the latter's field.
_STREAMS = dict(
    reasoning=("reasoning_text", "text"),
    message=("output_text", "text"),
    function_call=("function_call_arguments", "arguments"),
    custom_tool_call=("custom_tool_call_input", "input"),
)


class ResponseWriter(BlockWriter):
    def __init__(
        self, model: str, settings: Json, callees: Mapping[str, Callee], encrypts: bool
    ) -> None:
        """`settings` are repeated in the response. `encrypts` adds `encrypted_content`."""
        super().__init__(f"resp_{uuid.uuid4().hex}", model)
        self._settings, self._callees, self._encrypts = settings, callees, encrypts
        self._created, self._sequence = int(time.time()), itertools.count()
        self._output: list[Json] = []
        self._head: Json = {}  # the open item, without its text
        self._custom_input = CustomInput()

    def body(self) -> Json:
        usage, cut = self._usage, self._finish.reason == pb.FINISH_REASON_LENGTH
        return self._response("incomplete" if cut else "completed") | dict(
            completed_at=None if cut else int(time.time()),
            incomplete_details={"reason": "max_output_tokens"} if cut else None,
            output=self._output,
            usage=dict(
                input_tokens=usage.prompt_tokens,
                input_tokens_details=dict(cached_tokens=usage.cached_tokens, cache_write_tokens=0),
                output_tokens=usage.completion_tokens,
                output_tokens_details=dict(reasoning_tokens=usage.reasoning_tokens),
                total_tokens=usage.prompt_tokens + usage.completion_tokens,
            ),
        )

    def error_events(self, error: ApiError) -> list[Json]:
        """The SDK raises on the first event's `error`, and Codex reads the second."""
        cause = dict(code=error.code or "server_error", message=str(error), param=error.param)
        failed = self._response("failed") | dict(error=cause, output=self._output)
        return [
            self._event("error", **cause, **error.body()),
            self._event("response.failed", response=failed),
        ]

    def _start_events(self) -> Iterator[Json]:
        yield self._event("response.created", response=self._response("in_progress"))
        yield self._keepalive_event()

    def _keepalive_event(self) -> Json:
        return self._event("response.in_progress", response=self._response("in_progress"))

    def _block_start_events(self, block: Block) -> Iterator[Json]:
        callee = self._callees.get(block.name, Callee("function", block.name))
        kind, prefix = _ITEM_TYPES[callee.type if block.kind == "call" else block.kind]
        self._head = dict(type=kind, id=f"{prefix}_{uuid.uuid4().hex}")
        self._custom_input = CustomInput()
        if kind == "tool_search_call":
            self._head |= dict(call_id=block.call_id, execution="client")
        elif block.kind == "call":
            self._head |= dict(call_id=block.call_id, name=callee.name)
            self._head |= {"namespace": callee.namespace} if callee.namespace else {}
        item = self._item("", "in_progress")
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._item_event(block, "content_part.added", part=_part(kind, ""))

    def _delta_events(self, block: Block, text: str) -> Iterator[Json]:
        if self._head["type"] == "custom_tool_call":
            text = self._custom_input.push(text)
        return self._text_delta(block, text)

    def _text_delta(self, block: Block, text: str) -> Iterator[Json]:
        if text and (stream := _STREAMS.get(self._head["type"])):
            yield self._item_event(block, f"{stream[0]}.delta", delta=text)

    def _block_stop_events(self, block: Block, text: str) -> Iterator[Json]:
        kind, cut = self._head["type"], self._finish.reason == pb.FINISH_REASON_LENGTH
        if block.kind == "call":
            cut = whole_arguments(text) is None
        if kind == "custom_tool_call":
            text, rest = self._custom_input.finish(text)
            yield from self._text_delta(block, rest)
        if stream := _STREAMS.get(kind):
            named = {"name": self._head["name"]} if kind == "function_call" else {}
            yield self._item_event(block, f"{stream[0]}.done", **named, **{stream[1]: text})
        if block.kind != "call":
            yield self._item_event(block, "content_part.done", part=_part(kind, text))
        self._output.append(item := self._item(text, "incomplete" if cut else "completed"))
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _end_events(self) -> Iterator[Json]:
        response = self.body()
        yield self._event(f"response.{response['status']}", response=response)

    def _item(self, text: str, status: str) -> Json:
        item, kind = self._head | {"status": status}, self._head["type"]
        content = [_part(kind, text)] if text else []
        if kind == "message":
            return item | dict(role="assistant", content=content)
        if kind == "reasoning":
            opaque = opaque_reasoning.encode(text) if text and self._encrypts else None
            return item | dict(summary=[], content=content, encrypted_content=opaque)
        if kind == "tool_search_call":
            return item | {"arguments": whole_arguments(text) or {}}
        return item | {_STREAMS[kind][1]: text}

    def _response(self, status: str) -> Json:
        head = dict(id=self.id, object="response", created_at=self._created, model=self._model)
        unset = dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage"))
        fixed = dict(store=False, background=False, truncation="disabled", metadata={})
        return head | self._settings | unset | fixed | dict(status=status, output=[])

    def _item_event(self, block: Block, event: str, **fields: Any) -> Json:
        fields |= dict(item_id=self._head["id"], output_index=block.index)
        fields |= {} if block.kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if event.startswith("output_text") else {}
        return self._event(f"response.{event}", **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return dict(type=kind, sequence_number=next(self._sequence), **fields)


def _part(item_type: str, text: str) -> Json:
    if item_type == "reasoning":
        return dict(type="reasoning_text", text=text)
    return dict(type="output_text", text=text, annotations=[], logprobs=[])
