"""Turns output tokens into a response's text, reasoning and tool calls."""

import uuid
from collections.abc import Sequence

from disagg.gateway.chat import json_text
from disagg.gateway.chat.reply_parser import Parsed, ReplyParser
from disagg.tokenizer.detokenizer import Detokenizer, StopFilter
from disagg.tokenizer.tokenizer import Tokenizer
from disagg.v1.inference_pb2 import GenerateResponse


class ReplyText:
    """Detokenizes and parses a reply. Stop strings apply to content, not reasoning or calls."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        parser: ReplyParser | None,
        stream_calls: bool = False,
    ) -> None:
        parts = tokenizer.split("\n".join(parser.markers)) if parser else []
        shown = frozenset(part for part in parts if isinstance(part, int))
        self._detokenizer = Detokenizer(tokenizer, prompt, shown)
        self._stops, self._parser = StopFilter(stops), parser
        self._stream_calls, self._calls = stream_calls, 0
        self.ended = False  # by a stop string, or by the one call that was allowed

    @property
    def stop_string(self) -> str:
        return self._stops.matched

    def push(self, token: int, response: GenerateResponse, may_stop: bool = True) -> None:
        self._stops.armed = may_stop
        self._parse(self._detokenizer.push(token), response)

    def flush(self, response: GenerateResponse) -> None:
        if not self.ended:
            self._parse(self._detokenizer.flush(), response)
        if self._parser and not self.ended:
            self._emit(self._parser.flush(), response)
        response.text += self._stops.flush()

    def _parse(self, text: str, response: GenerateResponse) -> None:
        if self._parser:
            self._emit(self._parser.push(text), response)
        else:
            response.text += self._stops.push(text)
            self.ended = bool(self.stop_string)

    def _emit(self, parsed: Parsed, response: GenerateResponse) -> None:
        response.reasoning += parsed.reasoning
        response.text += self._stops.push(parsed.content)
        for name, arguments in parsed.calls:
            call_id = f"call_{uuid.uuid4().hex[:24]}"
            call = dict(id=call_id, name=name, arguments=json_text.dumps(arguments))
            if self._stream_calls:
                response.tool_call_deltas.add(index=self._calls, **call)
            else:
                response.tool_calls.add(**call)
            self._calls += 1
        self.ended = bool(self.stop_string or (self._parser and self._parser.done))
