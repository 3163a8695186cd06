"""Formats GenerateResponses as OpenAI choices, streaming or not."""

from abc import ABC, abstractmethod
from itertools import chain
from typing import Any

from disagg.gateway.api.openai.logprobs import Logprobs, output_logprobs, prompt_logprobs
from disagg.gateway.api.openai.requests import Batch
from disagg.tokenizer.tokenizer import Tokenizer
from disagg.v1 import inference_pb2 as pb

Json = dict[str, Any]


class Choice(ABC):
    def __init__(self, batch: Batch, index: int, tokenizer: Tokenizer | None) -> None:
        self.request, self.size = batch.requests[index], batch.sizes[index // batch.n]
        self._batch, self._index, self._tokenizer = batch, index, tokenizer
        self._logprobs = Logprobs(tokenizer) if self.request.HasField("logprobs") else None
        self._started = False

    @abstractmethod
    def chunks(self, response: pb.GenerateResponse) -> list[Json]:
        """The stream chunks for a response; none if it has nothing visible yet."""

    @abstractmethod
    def whole(self, response: pb.GenerateResponse) -> Json:
        """The complete choice, from all of its responses merged."""

    def _entry(self, logprobs: Json | None, finish: str | None, **rest: Any) -> Json:
        return dict(index=self._index, **rest, logprobs=logprobs, finish_reason=finish)


class TextChoice(Choice):
    def chunks(self, response: pb.GenerateResponse) -> list[Json]:
        entry = self.whole(response)
        visible = any(entry[key] for key in ("text", "logprobs", "finish_reason"))
        # With no tokenizer there is never any text, and a load tool still times the chunks.
        return [entry] if visible or not self._tokenizer else []

    def whole(self, response: pb.GenerateResponse) -> Json:
        shown, logprobs = not self._batch.echo_only, None
        echoing, self._started = self._batch.echo and not self._started, True
        text = (self._prompt_text() if echoing else "") + (response.text if shown else "")
        if self._logprobs:
            logprobs = self._logprobs.for_completion(
                lambda: chain(
                    prompt_logprobs(response.prompt_logprobs) if echoing else (),
                    output_logprobs(response) if shown else (),
                )
            )
        finish = _finish(response)
        return self._entry(logprobs, finish if shown else finish and "length", text=text)

    def _prompt_text(self) -> str:
        if self.request.text or not self._tokenizer:
            return self.request.text
        return self._tokenizer.decode(list(self.request.tokens.ids))


class ChatChoice(Choice):
    _calls = 0

    def chunks(self, response: pb.GenerateResponse) -> list[Json]:
        """Puts role, reasoning and finish reason in separate chunks, as clients expect."""
        deltas: list[Json] = [] if self._started else [dict(role="assistant", content="")]
        self._started = True
        if response.reasoning:
            deltas.append(_reasoning(response))
        if response.text:
            deltas.append({"content": response.text})
        for piece in response.tool_call_deltas:
            call = _call(piece) if piece.id else {"function": {"arguments": piece.arguments}}
            deltas.append({"tool_calls": [{"index": piece.index} | call]})
            self._calls = piece.index + 1
        entries = [self._entry(None, None, delta=delta) for delta in deltas]
        if self._logprobs and response.token_ids:
            entries = entries or [self._entry(None, None, delta={})]
            entries[-1]["logprobs"] = self._logprobs.for_chat(output_logprobs(response))
        if finish := _finish(response, self._calls):
            entries.append(self._entry(None, finish, delta={}))
        return entries

    def whole(self, response: pb.GenerateResponse) -> Json:
        calls = list(map(_call, response.tool_calls))
        message: Json = dict(role="assistant", content=response.text or (None if calls else ""))
        message |= _reasoning(response) if response.reasoning else {}
        message |= {"tool_calls": calls} if calls else {}
        logprobs = self._logprobs.for_chat(output_logprobs(response)) if self._logprobs else None
        return self._entry(logprobs, _finish(response, len(calls)), message=message)


def usage_of(batch: Batch, usages: list[pb.Usage]) -> Json:
    """Token usage of a request. A prompt counts once, however many choices it has."""
    prompts = [usages[first : first + batch.n] for first in range(0, len(usages), batch.n)]
    prompt = sum(choices[0].prompt_tokens for choices in prompts)
    cached = sum(min(usage.cached_tokens for usage in choices) for choices in prompts)
    output = 0 if batch.echo_only else sum(usage.completion_tokens for usage in usages)
    return dict(
        prompt_tokens=prompt,
        completion_tokens=output,
        total_tokens=prompt + output,
        prompt_tokens_details={"cached_tokens": cached},
        completion_tokens_details={"reasoning_tokens": sum(u.reasoning_tokens for u in usages)},
    )


def _reasoning(response: pb.GenerateResponse) -> Json:
    """Reasoning under both of the names that clients read."""
    return dict(reasoning_content=response.reasoning, reasoning=response.reasoning)


def _call(call: pb.ToolCall | pb.ToolCallDelta) -> Json:
    return dict(
        id=call.id, type="function", function=dict(name=call.name, arguments=call.arguments)
    )


def _finish(response: pb.GenerateResponse, calls: int = 0) -> str | None:
    if not response.HasField("finish"):
        return None
    if response.finish.reason == pb.FINISH_REASON_LENGTH:
        return "length"
    return "tool_calls" if calls else "stop"
