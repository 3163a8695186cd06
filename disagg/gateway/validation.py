"""From a client's request to a job, or to an error that names the field and its limit."""

import math
import secrets
import uuid
from collections.abc import Callable, Sequence
from typing import NamedTuple

import grpc

from disagg.gateway.card import ModelCard
from disagg.gateway.chat import ChatError
from disagg.rpc import CallError
from disagg.v1.inference_pb2 import GenerateRequest, Sampling
from disagg.v1.worker_pb2 import Job

MOST_LOGPROBS = 1024
MOST_STOPS, LONGEST_STOP = 256, 1024

_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda x: x >= 0, "at least 0"),
    "top_p": (lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (lambda x: 0 <= x <= 1, "between 0 and 1"),
    "repetition_penalty": (lambda x: x > 0, "above 0"),
    "presence_penalty": (lambda x: -2 <= x <= 2, "between -2 and 2"),
    "frequency_penalty": (lambda x: -2 <= x <= 2, "between -2 and 2"),
}


class Limits(NamedTuple):
    vocab_size: int
    max_model_len: int


def make_job(request: GenerateRequest, card: ModelCard, limits: Limits) -> Job:
    stopping = request.stopping
    tokens = _prompt_tokens(request, card)
    if not tokens:
        raise _invalid("prompt is empty")
    _check_tokens("prompt", tokens, limits)
    _check_tokens("stopping.stop_token_ids", stopping.stop_token_ids, limits)
    _check_stops(stopping.stop, card)
    if request.logprobs > (most := min(MOST_LOGPROBS, limits.vocab_size)):
        raise _invalid(f"logprobs is {request.logprobs}; the limit is {most}")
    return Job(
        request_id=request.request_id or uuid.uuid4().hex,
        tokens=tokens,
        prompt_length=len(tokens),
        max_tokens=_max_tokens(request, len(tokens), limits.max_model_len),
        sampling=_sampling(request.sampling, card),
        stop_tokens={*stopping.stop_token_ids, *(() if stopping.ignore_eos else card.end_tokens)},
        logprobs=request.logprobs if request.HasField("logprobs") else None,
    )


def _prompt_tokens(request: GenerateRequest, card: ModelCard) -> Sequence[int]:
    kind = request.WhichOneof("prompt")
    if kind in (None, "tokens"):
        return request.tokens.ids
    if card.vocabulary is None:
        raise _invalid(f"{kind}: this model has no tokenizer.json, so send tokens")
    if kind == "text":
        return card.vocabulary.encode(request.text, add_special_tokens=True) if request.text else []
    if not request.chat.messages:
        raise _invalid("chat.messages is empty")
    try:
        text = card.render_chat(
            [dict(role=m.role, content=m.content) for m in request.chat.messages]
        )
    except ChatError as error:
        raise _invalid(f"chat: {error}") from None
    return card.vocabulary.encode(text, add_special_tokens=False)


def _max_tokens(request: GenerateRequest, prompt_length: int, context: int) -> int:
    if prompt_length >= context:
        raise _invalid(
            f"prompt has {prompt_length} tokens; max_model_len is {context}, with output"
        )
    if not request.stopping.HasField("max_tokens"):
        return context - prompt_length
    max_tokens = request.stopping.max_tokens
    if max_tokens == 0:
        raise _invalid("stopping.max_tokens must be at least 1")
    if prompt_length + max_tokens > context:
        raise _invalid(
            f"stopping.max_tokens is {max_tokens} and the prompt has {prompt_length} tokens; "
            f"max_model_len is {context}"
        )
    return max_tokens


def _sampling(asked: Sampling, card: ModelCard) -> Sampling:
    # The seed is fixed here, so that every worker that takes the request draws alike.
    sampling = Sampling(seed=secrets.randbits(64))
    sampling.MergeFrom(card.sampling_defaults)
    sampling.MergeFrom(asked)
    for name, (allowed, limit) in _RANGES.items():
        value = getattr(sampling, name)
        if not (math.isfinite(value) and allowed(value)):
            raise _invalid(f"sampling.{name} is {value:g}; it must be finite and {limit}")
    return sampling


def _check_tokens(field: str, tokens: Sequence[int], limits: Limits) -> None:
    if (highest := max(tokens, default=0)) >= limits.vocab_size:
        raise _invalid(
            f"{field} has token {highest}; the vocabulary has {limits.vocab_size} tokens"
        )


def _check_stops(stops: Sequence[str], card: ModelCard) -> None:
    if stops and card.vocabulary is None:
        raise _invalid("stopping.stop: this model has no tokenizer.json, so use stop_token_ids")
    if len(stops) > MOST_STOPS:
        raise _invalid(f"stopping.stop has {len(stops)} strings; the limit is {MOST_STOPS}")
    if not all(0 < len(stop) <= LONGEST_STOP for stop in stops):
        raise _invalid(f"stopping.stop: each string must have 1 to {LONGEST_STOP} characters")


def _invalid(message: str) -> CallError:
    return CallError(grpc.StatusCode.INVALID_ARGUMENT, message)
