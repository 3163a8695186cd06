"""The results of `disagg.LLM`, in vLLM's shape."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from disagg.tokenizer.tokenizer import Tokenizer
from disagg.v1 import inference_pb2 as pb


class Logprob(NamedTuple):
    logprob: float
    rank: int | None  # from 1; None if the token is not among the alternatives asked for
    decoded_token: str | None


Logprobs = dict[int, Logprob]  # at one position, by token id; the token that stands there is first


@dataclass
class CompletionOutput:
    """One of a prompt's `n` replies."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", "length" or "error"
    logprobs: list[Logprobs] | None = None
    cumulative_logprob: float | None = None
    reasoning: str = ""
    tool_calls: Sequence[pb.ToolCall] = ()
    error: str = ""


@dataclass
class RequestOutput:
    """A prompt and its replies."""

    prompt: str | None  # None for token ids and chats
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput] = field(default_factory=list)
    prompt_logprobs: list[Logprobs | None] | None = None  # the first token has none
    num_cached_tokens: int = 0

    def add(
        self, reply: pb.GenerateResponse, error: str, scored: bool, tokenizer: Tokenizer | None
    ) -> None:
        """Appends a whole reply. `scored`: its log-probabilities were asked for."""
        stopped = reply.finish.reason == pb.FINISH_REASON_STOP
        reason = "error" if error else "stop" if stopped else "length"
        output = CompletionOutput(len(self.outputs), reply.text, list(reply.token_ids), reason)
        output.reasoning, output.tool_calls = reply.reasoning, list(reply.tool_calls)
        output.error = error
        if scored:
            output.cumulative_logprob = sum(step.logprob for step in reply.logprobs)
            output.logprobs = [
                _position(token, step.logprob, step.top_ids, step.top_logprobs, tokenizer)
                for token, step in zip(reply.token_ids, reply.logprobs, strict=True)
            ]
        if not self.outputs:
            self.num_cached_tokens = reply.finish.usage.cached_tokens
            if reply.HasField("prompt_logprobs"):
                self.prompt_logprobs = [None, *_prompt_positions(reply.prompt_logprobs, tokenizer)]
        self.outputs.append(output)


def _prompt_positions(scores: pb.PromptLogprobs, tokenizer: Tokenizer | None) -> list[Logprobs]:
    width = len(scores.top_ids) // max(len(scores.logprobs), 1)
    chosen = zip(scores.token_ids[1:], scores.logprobs, strict=True)
    return [
        _position(token, logprob, scores.top_ids[row], scores.top_logprobs[row], tokenizer)
        for n, (token, logprob) in enumerate(chosen)
        for row in [slice(n * width, (n + 1) * width)]
    ]


def _position(
    token: int,
    logprob: float,
    top_ids: Sequence[int],
    top_logprobs: Sequence[float],
    tokenizer: Tokenizer | None,
) -> Logprobs:
    values = {token: logprob} | dict(zip(top_ids, top_logprobs, strict=True))
    ranks = {listed: rank for rank, listed in enumerate(top_ids, 1)}
    return {
        t: Logprob(value, ranks.get(t), tokenizer.decode([t], special=True) if tokenizer else None)
        for t, value in values.items()
    }
