"""From a request's body to one GenerateRequest for each choice."""

from dataclasses import dataclass
from typing import Any

from disagg.gateway.api.errors import ApiError
from disagg.gateway.api.openai.fields import UINT32, Fields
from disagg.gateway.api.openai.messages import read_chat
from disagg.gateway.chat import json_text
from disagg.v1 import inference_pb2 as pb

MOST_N, MOST_CHOICES, MOST_BYTES_IN_ALL = 128, 1024, 256 << 20
COMPLETION_TOKENS = 16  # /v1/completions' default

_NUMBERS = (
    "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
)  # fmt: skip
_HARMLESS = (
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
    "prompt_cache_retention", "prompt_cache_options", "prediction", "priority", "request_id",
    "tool_stream",
)  # fmt: skip
_NEUTRAL: dict[str, Any] = dict(
    suffix="", echo=False, modalities=["text"], verbosity="medium", functions=[], min_tokens=0,
    function_call="none", use_beam_search=False, length_penalty=1, skip_special_tokens=True,
    include_stop_str_in_output=False, add_generation_prompt=True, continue_final_message=False,
)  # fmt: skip


@dataclass
class Order:
    choices: list[pb.GenerateRequest]  # `n` for each prompt in turn
    sizes: list[int]  # for each prompt, the bytes of one of its choices
    n: int
    stream: bool
    stream_usage: bool
    echo: bool
    echo_only: bool  # a token is generated, since a request must have one, and is not shown


def read_order(source: bytes, served: str, is_chat: bool) -> Order:
    try:
        document = json_text.loads(source.decode("utf-8-sig"))
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    try:
        return _order(Fields(document), served, is_chat)
    except RecursionError:
        raise ApiError("the body is nested too deeply") from None


def _order(body: Fields, served: str, is_chat: bool) -> Order:
    check_model(body.get("model", str) or served, served)
    echo = not is_chat and bool(body.get("echo", bool))
    max_tokens = body.whole("max_tokens", 0 if echo else 1)
    max_tokens = body.whole("max_completion_tokens", 1) or max_tokens
    if max_tokens is None and not is_chat:
        max_tokens = COMPLETION_TOKENS
    shared = pb.GenerateRequest(
        sampling=_sampling(body),
        stopping=_stopping(body, 1 if max_tokens == 0 else max_tokens),
        logprobs=_chat_logprobs(body) if is_chat else body.whole("logprobs", 0),
        cache_salt=body.get("cache_salt", str),
        json_schema=_json_schema(body),
    )
    if echo and shared.HasField("logprobs"):
        shared.prompt_logprobs = shared.logprobs
    prompts = [pb.GenerateRequest(chat=read_chat(body))] if is_chat else _prompts(body)
    n, stream = body.whole("n", 1, MOST_N) or 1, bool(body.get("stream", bool))
    options = Fields(body.get("stream_options", dict) or {}, "stream_options")
    body.refuse_the_rest(_HARMLESS, _NEUTRAL | {"best_of": n})
    stream_usage = bool(options.get("include_usage", bool))
    sizes = [prompt.ByteSize() + shared.ByteSize() for prompt in prompts]
    if len(prompts) * n > MOST_CHOICES or sum(sizes) * n > MOST_BYTES_IN_ALL:
        limit = f"{MOST_CHOICES} choices and {MOST_BYTES_IN_ALL >> 20} MiB"
        raise ApiError(f"n times the prompts is past the limit of {limit}", "n")
    return Order(
        _choices(prompts, shared, n), sizes, n, stream, stream_usage, echo, max_tokens == 0
    )


def check_model(asked: str, served: str) -> None:
    if asked != served:
        message = f"the model {asked[:200]} does not exist here; this service has {served}"
        raise ApiError(message, "model", 404, "model_not_found")


def _choices(
    prompts: list[pb.GenerateRequest], shared: pb.GenerateRequest, n: int
) -> list[pb.GenerateRequest]:
    choices = []
    for prompt in prompts:
        for number in range(n):
            choices.append(choice := pb.GenerateRequest())
            choice.MergeFrom(shared)
            choice.MergeFrom(prompt)
            if shared.sampling.HasField("seed"):
                choice.sampling.seed = (shared.sampling.seed + number) % (1 << 64)
    return choices


def _prompts(body: Fields) -> list[pb.GenerateRequest]:
    given = body.any("prompt")
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = []
    for prompt in given[: MOST_CHOICES + 1] if several else [given]:
        if isinstance(prompt, str):
            prompts.append(pb.GenerateRequest(text=prompt))
        elif _are_tokens(prompt):
            prompts.append(pb.GenerateRequest(tokens=pb.TokenIds(ids=prompt)))
        else:
            raise body.error("prompt", "must be a string, a list of token ids, or a list of either")
    return prompts


def _sampling(body: Fields) -> pb.Sampling:
    seed, top_k = body.whole("seed", -1 << 63, (1 << 64) - 1), body.whole("top_k", -1)
    numbers: dict[str, Any] = {name: body.number(name) for name in _NUMBERS}
    sampling = pb.Sampling(
        seed=None if seed is None else seed % (1 << 64),
        top_k=0 if top_k == -1 else top_k,
        **numbers,
    )
    bias = body.get("logit_bias", dict) or {}
    values = Fields(bias, "logit_bias")
    for key in bias:
        if not (key.isdecimal() and len(key) < 10):
            raise body.error("logit_bias", "must have token ids as its keys")
        sampling.logit_bias[int(key)] = values.number(key) or 0
    return sampling


def _stopping(body: Fields, max_tokens: int | None) -> pb.Stopping:
    stop, tokens = body.any("stop") or [], body.get("stop_token_ids", list) or []
    stop = [stop] if isinstance(stop, str) else stop
    if not (isinstance(stop, list) and all(isinstance(text, str) for text in stop)):
        raise body.error("stop", "must be a string or a list of strings")
    if not _are_tokens(tokens):
        raise body.error("stop_token_ids", "must be a list of token ids")
    ignore_eos = bool(body.get("ignore_eos", bool))
    if ignore_eos and not (stop or tokens):
        body.whole("min_tokens", 0, max_tokens or 0)  # load tools send it too, to no effect
    return pb.Stopping(
        max_tokens=max_tokens, stop=stop, stop_token_ids=tokens, ignore_eos=ignore_eos
    )


def _chat_logprobs(body: Fields) -> int | None:
    wanted, alternatives = body.get("logprobs", bool), body.whole("top_logprobs", 0)
    if alternatives and not wanted:
        raise body.error("top_logprobs", "needs logprobs to be true")
    return (alternatives or 0) if wanted else None


def _json_schema(body: Fields) -> str:
    given = Fields(body.get("response_format", dict) or {"type": "text"}, "response_format")
    if (kind := given.need("type", str)) == "text":
        return ""
    if kind == "json_object":
        return json_text.dumps(given.get("schema", dict) or {"type": "object"})
    if kind == "json_schema":
        return json_text.dumps(given.object("json_schema").need("schema", dict))
    raise given.error("type", "must be text, json_object or json_schema")


def _are_tokens(value: Any) -> bool:
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        return False
    return not value or (min(value) >= 0 and max(value) <= UINT32)
