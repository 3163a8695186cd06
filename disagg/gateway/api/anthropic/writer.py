"""Writes a reply as the Messages API's events, and as its Message object."""

import contextlib
import uuid
from collections.abc import Iterator

from pydantic_core import from_json

from disagg.gateway.api import opaque_reasoning
from disagg.gateway.api.block_writer import Block, BlockWriter, Json, whole_arguments
from disagg.gateway.api.errors import ApiError
from disagg.v1 import inference_pb2 as pb

_DELTAS = dict(
    reasoning=("thinking_delta", "thinking"),
    text=("text_delta", "text"),
    call=("input_json_delta", "partial_json"),
)


class MessageWriter(BlockWriter):
    def __init__(self, model: str, omits_thinking: bool) -> None:
        """With `omits_thinking`, reasoning travels only in its block's signature."""
        super().__init__(f"msg_{uuid.uuid4().hex}", model)
        self._omits_thinking = omits_thinking
        self._content: list[Json] = []
        self._has_broken_call = False

    def body(self) -> Json:
        message = dict(id=self.id, type="message", role="assistant", model=self._model)
        return (
            message | self._stop() | dict(content=list(self._content), usage=self._token_counts())
        )

    def error_events(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def _start_events(self) -> Iterator[Json]:
        yield dict(type="message_start", message=self.body())

    def _keepalive_event(self) -> Json:
        return dict(type="ping")

    def _block_start_events(self, block: Block) -> Iterator[Json]:
        empty = self._content_block(block, "")
        empty |= {"signature": ""} if block.kind == "reasoning" else {}
        yield dict(type="content_block_start", index=block.index, content_block=empty)

    def _delta_events(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        if not (block.kind == "reasoning" and self._omits_thinking):
            yield _delta(block, {"type": kind, key: text})

    def _block_stop_events(self, block: Block, text: str) -> Iterator[Json]:
        self._content.append(content := self._content_block(block, text))
        self._has_broken_call |= block.kind == "call" and whole_arguments(text) is None
        if block.kind == "reasoning":
            yield _delta(block, dict(type="signature_delta", signature=content["signature"]))
        yield dict(type="content_block_stop", index=block.index)

    def _end_events(self) -> Iterator[Json]:
        yield dict(type="message_delta", delta=self._stop(), usage=self._token_counts())
        yield dict(type="message_stop")

    def _content_block(self, block: Block, text: str) -> Json:
        if block.kind == "text":
            return dict(type="text", text=text)
        if block.kind == "call":
            return dict(type="tool_use", id=block.call_id, name=block.name, input=_input(text))
        shown, hidden = ("", text) if self._omits_thinking else (text, "")
        return dict(type="thinking", thinking=shown, signature=opaque_reasoning.encode(hidden))

    def _stop(self) -> Json:
        finish, reason = self._finish, None
        # The SDK completes broken arguments, so only this reason tells it not to run the call.
        if finish.reason == pb.FINISH_REASON_LENGTH or self._has_broken_call:
            reason = "max_tokens"
        elif any(block["type"] == "tool_use" for block in self._content):
            reason = "tool_use"
        elif finish.reason:
            reason = "stop_sequence" if finish.stop_string else "end_turn"
        matched = finish.stop_string if reason == "stop_sequence" else None
        return dict(stop_reason=reason, stop_sequence=matched)

    def _token_counts(self) -> Json:
        """Unlike OpenAI's, this API's input_tokens leaves out those read from the cache."""
        usage = self._usage
        return dict(
            input_tokens=usage.prompt_tokens - usage.cached_tokens,
            cache_read_input_tokens=usage.cached_tokens,
            cache_creation_input_tokens=0,
            output_tokens=usage.completion_tokens,
            output_tokens_details={"thinking_tokens": usage.reasoning_tokens},
        )


def _delta(block: Block, delta: Json) -> Json:
    return dict(type="content_block_delta", index=block.index, delta=delta)


def _input(arguments: str) -> Json:
    """A call's arguments. Of a call that was cut short, the whole values, as the SDK reads them."""
    if (whole := whole_arguments(arguments)) is not None:
        return whole
    with contextlib.suppress(ValueError):
        return from_json(arguments, allow_partial=True, allow_inf_nan=False)
    return {}
