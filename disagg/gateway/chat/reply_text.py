"""From a request's tokens to what its client reads."""

import uuid
from collections.abc import Sequence

from disagg.gateway.chat import json_text
from disagg.gateway.chat.reply_parser import Parsed, ReplyParser
from disagg.tokenizer.detokenizer import Detokenizer, StopFilter
from disagg.tokenizer.tokenizer import Tokenizer
from disagg.v1.inference_pb2 import GenerateResponse


class ReplyText:
    """Stop strings end content only: they cut neither reasoning nor a call."""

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
        self._take(self._detokenizer.push(token), response)

    def flush(self, response: GenerateResponse) -> None:
        if not self.ended:
            self._take(self._detokenizer.flush(), response)
        if self._parser and not self.ended:
            self._show(self._parser.flush(), response)
        response.text += self._stops.flush()

    def _take(self, text: str, response: GenerateResponse) -> None:
        if self._parser:
            self._show(self._parser.push(text), response)
        else:
            response.text += self._stops.push(text)
            self.ended = self._stops.stopped

    def _show(self, parsed: Parsed, response: GenerateResponse) -> None:
        response.reasoning += parsed.reasoning
        response.text += self._stops.push(parsed.content)
        for name, arguments in parsed.calls:
            identity = f"call_{uuid.uuid4().hex[:24]}"
            response.tool_calls.add(id=identity, name=name, arguments=json_text.dumps(arguments))
        self.ended = self._stops.stopped or bool(self._parser and self._parser.done)
