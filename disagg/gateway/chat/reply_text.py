"""Turns output tokens into a response's text, reasoning and tool calls."""

import uuid
from array import array
from bisect import bisect_left
from collections.abc import Sequence

from disagg.gateway.chat.parsing.events import Event
from disagg.gateway.chat.reply_parser import ReplyParser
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
        self._detokenizer, self._stops = Detokenizer(tokenizer, prompt), StopFilter(stops)
        self._parser, self._index = parser, -1  # of the newest call
        # What is yet to be written. A call has no name if an earlier response began it.
        self._reasoning, self._content = list[str](), list[str]()
        self._calls: list[tuple[str, list[str]]] = []
        self._markers = {tokenizer.added[text]: text for text in parser.tokens} if parser else {}
        self._starts = array("q")  # the parser's length before each token

    @property
    def ended(self) -> bool:
        """Whether a stop string has ended the reply, or the one call that was allowed."""
        return bool(self.stop_string or (self._parser and self._parser.done))

    @property
    def stop_string(self) -> str:
        return self._stops.matched

    @property
    def reasoning_tokens(self) -> int:
        return bisect_left(self._starts, self._parser.reasoning_end) if self._parser else 0

    def push(self, token: int, may_stop: bool = True) -> None:
        self._stops.armed, parser = may_stop, self._parser
        if not parser:
            return self._parse(self._detokenizer.push(token))
        self._starts.append(parser.length)
        if marker := self._markers.get(token):
            self._parse(self._detokenizer.push(token, show_special=True).removesuffix(marker))
            self._keep(parser.push(marker, is_token=True))
        else:  # an argument that names a special token must not lose it
            self._parse(self._detokenizer.push(token, show_special=parser.in_value))

    def flush(self, cut: bool = False) -> None:
        """Ends the reply. `cut`: max_tokens did that, and not the model."""
        if not self.ended:
            self._parse(self._detokenizer.flush())
        if self._parser and not self.ended:
            self._keep(self._parser.flush(cut))
        self._content.append(self._stops.flush())

    def write(self, response: GenerateResponse) -> None:
        """Puts what is new since the last time into `response`."""
        response.reasoning, response.text = "".join(self._reasoning), "".join(self._content)
        streams = self._parser and self._parser.options.stream_calls
        for name, pieces in self._calls:
            call_id, arguments = name and f"call_{uuid.uuid4().hex[:24]}", "".join(pieces)
            if not streams:
                response.tool_calls.add(id=call_id, name=name, arguments=arguments)
                continue
            if name:
                self._index += 1
                response.tool_call_deltas.add(index=self._index, id=call_id, name=name)
            response.tool_call_deltas.add(index=self._index, arguments=arguments)
        self._reasoning, self._content, self._calls = [], [], []

    def _parse(self, text: str) -> None:
        if self._parser:
            self._keep(self._parser.push(text))
        else:
            self._content.append(self._stops.push(text))

    def _keep(self, events: list[Event]) -> None:
        for kind, text in events:
            if self._stops.matched:
                return
            if kind == "content":
                self._content.append(self._stops.push(text))
            elif kind == "reasoning":
                self._reasoning.append(text)
            elif kind == "call":
                self._content.append(self._stops.flush())  # no stop string spans a call
                self._calls.append((text, []))
            else:
                self._calls = self._calls or [("", [])]
                self._calls[-1][1].append(text)
