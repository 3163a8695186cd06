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
    ) -> None:
        parts = tokenizer.split("\n".join(parser.markers)) if parser else []
        shown = frozenset(part for part in parts if isinstance(part, int))
        self._detokenizer = Detokenizer(tokenizer, prompt, shown)
        self._stops, self._parser = StopFilter(stops), parser
        self.ended = False  # by a stop string, or by the one call that was allowed

    def push(self, token: int, response: GenerateResponse) -> None:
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
            self.ended = self._stops.stopped

    def _emit(self, parsed: Parsed, response: GenerateResponse) -> None:
        response.reasoning += parsed.reasoning
        response.text += self._stops.push(parsed.content)
        for name, arguments in parsed.calls:
            call_id = f"call_{uuid.uuid4().hex[:24]}"
            response.tool_calls.add(id=call_id, name=name, arguments=json_text.dumps(arguments))
        self.ended = self._stops.stopped or bool(self._parser and self._parser.done)
