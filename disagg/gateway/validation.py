"""Validates and tokenizes a GenerateRequest into a worker's Job."""

import secrets
from collections.abc import Mapping, Sequence, Sized
from typing import NamedTuple

import grpc
import numpy as np

from disagg.common.limits import MAX_BIASES, MAX_LOGPROBS
from disagg.common.rpc import CallError
from disagg.gateway import long_text
from disagg.gateway.chat.prompt import Prompt, chat_prompt, text_prompt
from disagg.gateway.chat.reply_parser import ReplyParser
from disagg.gateway.errors import ContextLengthError, FieldError
from disagg.gateway.model_info import ModelInfo
from disagg.gateway.sampling_defaults import check_ranges
from disagg.v1.inference_pb2 import GenerateRequest, Sampling
from disagg.v1.worker_pb2 import Job

MAX_PROMPT_LOGPROBS = 4 << 20  # in total, so that they fit one message
MAX_BIAS = 100
MAX_STOPS, MAX_STOP_LENGTH = 256, 1024
MAX_MESSAGES = MAX_STOP_TOKENS = 65536
MAX_ID_LENGTH = 4096
MAX_CHARS_PER_TOKEN, MIN_TEXT_LIMIT = 32, 1 << 20
TOKENIZED_PAST_CONTEXT = 1 << 17


class Limits(NamedTuple):
    vocab_size: int
    max_model_len: int


def make_job(request: GenerateRequest, model_info: ModelInfo, limits: Limits) -> Job:
    return prepare(request, model_info, limits)[0]


def prepare(
    request: GenerateRequest, model_info: ModelInfo, limits: Limits
) -> tuple[Job, ReplyParser | None]:
    """Returns the job and the parser for its output, or raises FieldError."""
    stopping = request.stopping
    _check_size("request_id", request.request_id, MAX_ID_LENGTH, "characters")
    _check_size("cache_salt", request.cache_salt, MAX_ID_LENGTH, "characters")
    _check_size("stopping.stop_token_ids", stopping.stop_token_ids, MAX_STOP_TOKENS, "tokens")
    prompt = _prompt(request, model_info)
    tokens = _prompt_tokens(request, prompt, model_info, limits.max_model_len)
    if not tokens:
        raise FieldError("prompt", "is empty")
    _check_tokens("prompt", tokens, limits)
    _check_tokens("stopping.stop_token_ids", stopping.stop_token_ids, limits)
    _check_stops(stopping.stop, model_info)
    _check_logprobs(request, len(tokens), limits)
    _check_bias(request.sampling.logit_bias, limits)
    if prompt.grammar and stopping.ignore_eos:
        raise FieldError(
            "stopping.ignore_eos", "cannot go with structured output, which has to end"
        )
    max_tokens = _max_tokens(request, len(tokens), limits.max_model_len)
    max_tokens = min(max_tokens, model_info.max_new_tokens or max_tokens)
    if stopping.min_tokens > max_tokens:
        detail = f"is {stopping.min_tokens}; the reply can have at most {max_tokens} tokens"
        raise FieldError("stopping.min_tokens", detail)
    job = Job(
        request_id=request.request_id,
        tokens=tokens,
        prompt_length=len(tokens),
        max_tokens=max_tokens,
        min_tokens=stopping.min_tokens,
        priority=request.priority,
        sampling=_sampling(request.sampling, model_info),
        stop_tokens={
            *stopping.stop_token_ids,
            *(() if stopping.ignore_eos else model_info.end_tokens),
        },
        logprobs=request.logprobs if request.HasField("logprobs") else None,
        cache_salt=request.cache_salt,
        prompt_logprobs=request.prompt_logprobs if request.HasField("prompt_logprobs") else None,
        grammar=prompt.grammar,
    )
    job.sampling.logit_bias.update(dict.fromkeys(prompt.banned, -MAX_BIAS))
    return job, prompt.parser


def most_tokens(limits: Limits) -> int:
    """The limit on text that is only tokenized. Agents count a history that no longer fits."""
    return limits.max_model_len + TOKENIZED_PAST_CONTEXT


def prompt_ids(
    request: GenerateRequest, model_info: ModelInfo, limits: Limits, add_special_tokens: bool
) -> Sequence[int]:
    """The tokens of a request's prompt, which need not fit the context."""
    prompt, most = _prompt(request, model_info), most_tokens(limits)
    try:
        return _prompt_tokens(request, prompt, model_info, most + 1, add_special_tokens)
    except ContextLengthError:
        raise ContextLengthError("prompt", f"is past the limit of {most} tokens") from None


def _prompt(request: GenerateRequest, model_info: ModelInfo) -> Prompt:
    try:
        if not (request.HasField("chat") and model_info.tokenizer):
            return text_prompt(request)
        if not request.chat.messages:
            raise FieldError("chat.messages", "is empty")
        _check_size("chat.messages", request.chat.messages, MAX_MESSAGES, "messages")
        return chat_prompt(request, model_info, model_info.tokenizer)
    except RecursionError:
        message = "the request has JSON that is nested too deeply"
        raise CallError(grpc.StatusCode.INVALID_ARGUMENT, message) from None


def _prompt_tokens(
    request: GenerateRequest,
    prompt: Prompt,
    model_info: ModelInfo,
    context: int,
    add_special_tokens: bool = True,
) -> Sequence[int]:
    kind = request.WhichOneof("prompt")
    if kind in (None, "tokens"):
        _check_length(len(request.tokens.ids), context)
        return request.tokens.ids
    if model_info.tokenizer is None:
        raise FieldError(kind, ": this model has no tokenizer.json, so send tokens")
    if len(prompt.text) > (most := max(MIN_TEXT_LIMIT, MAX_CHARS_PER_TOKEN * context)):
        size = f"has {len(prompt.text)} characters"
        raise ContextLengthError(kind, f"{size}; with max_model_len {context} the limit is {most}")
    if prompt.pieces:
        tokens = long_text.encode_pieces(model_info.tokenizer, prompt.pieces, context)
    else:
        special = add_special_tokens and kind == "text"
        tokens = long_text.encode_text(model_info.tokenizer, prompt.text, special, context)
    _check_length(len(tokens), context)
    return tokens if prompt.text else []


def _check_logprobs(request: GenerateRequest, prompt_length: int, limits: Limits) -> None:
    most = min(MAX_LOGPROBS, limits.vocab_size)
    for field in ("logprobs", "prompt_logprobs"):
        if (count := getattr(request, field)) > most:
            raise FieldError(field, f"is {count}; the limit is {most}")
    if (total := prompt_length * request.prompt_logprobs) > MAX_PROMPT_LOGPROBS:
        raise FieldError(
            "prompt_logprobs", f"comes to {total} alternatives; the limit is {MAX_PROMPT_LOGPROBS}"
        )


def _check_bias(bias: Mapping[int, float], limits: Limits) -> None:
    _check_size("sampling.logit_bias", bias, MAX_BIASES, "tokens")
    _check_tokens("sampling.logit_bias", list(bias), limits)
    if not all(abs(value) <= MAX_BIAS for value in bias.values()):
        raise FieldError("sampling.logit_bias", f"must be between -{MAX_BIAS} and {MAX_BIAS}")


def _check_length(prompt_length: int, context: int) -> None:
    if prompt_length >= context:
        raise ContextLengthError(
            "prompt", f"has {prompt_length} tokens; max_model_len is {context}, with output"
        )


def _check_size(field: str, value: Sized, most: int, unit: str) -> None:
    if len(value) > most:
        raise FieldError(field, f"has {len(value)} {unit}; the limit is {most}")


def _max_tokens(request: GenerateRequest, prompt_length: int, context: int) -> int:
    if not request.stopping.HasField("max_tokens"):
        return context - prompt_length
    max_tokens = request.stopping.max_tokens
    if max_tokens == 0:
        raise FieldError("stopping.max_tokens", "must be at least 1")
    if prompt_length + max_tokens > context and not request.stopping.max_tokens_is_ceiling:
        raise ContextLengthError(
            "stopping.max_tokens",
            f"is {max_tokens} and the prompt has {prompt_length} tokens; "
            f"max_model_len is {context}",
        )
    return min(max_tokens, context - prompt_length)


def _sampling(requested: Sampling, model_info: ModelInfo) -> Sampling:
    # The seed is fixed here, so that a request samples the same tokens after a failover.
    sampling = Sampling(seed=secrets.randbits(64))
    sampling.MergeFrom(model_info.sampling_defaults)
    sampling.MergeFrom(requested)
    check_ranges(sampling)
    return sampling


def _check_tokens(field: str, tokens: Sequence[int], limits: Limits) -> None:
    if (highest := np.asarray(tokens).max(initial=0)) >= limits.vocab_size:
        raise FieldError(
            field, f"has token {highest}; the vocabulary has {limits.vocab_size} tokens"
        )


def _check_stops(stops: Sequence[str], model_info: ModelInfo) -> None:
    if stops and model_info.tokenizer is None:
        raise FieldError(
            "stopping.stop", ": this model has no tokenizer.json, so use stop_token_ids"
        )
    _check_size("stopping.stop", stops, MAX_STOPS, "strings")
    if not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise FieldError(
            "stopping.stop", f": each string must have 1 to {MAX_STOP_LENGTH} characters"
        )
