"""Request models for completions and chat, and their translation to GenerateRequests."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from disagg.common.limits import MAX_BIASES
from disagg.gateway.api.body import (
    UINT32,
    UNSUPPORTED,
    Count,
    Float32,
    Int,
    Items,
    parse_body,
)
from disagg.gateway.api.content import refuse_attachments
from disagg.gateway.api.errors import ApiError
from disagg.gateway.api.openai import structured_outputs
from disagg.gateway.api.openai.messages import Message, Tool
from disagg.gateway.api.openai.structured_outputs import StructuredOutputs
from disagg.gateway.api.tolerance import Tolerant, Unsupported
from disagg.gateway.chat import json_text
from disagg.gateway.process import yield_gil
from disagg.v1 import inference_pb2 as pb

MAX_N, MAX_CHOICES, MAX_TOTAL_BYTES = 128, 1024, 32 << 20

# Options of OpenAI, vLLM and SGLang that would change the result and are not implemented, each
# with the value at which it does nothing. Any other unknown option is ignored.
_NO_OPS: dict[str, Any] = dict(
    suffix="", echo=False, modalities=["text"], functions=[], function_call="none",
    use_beam_search=False, length_penalty=1, skip_special_tokens=True, no_stop_trim=False,
    spaces_between_special_tokens=True, include_stop_str_in_output=False, include_reasoning=True,
    separate_reasoning=True, add_generation_prompt=True, continue_final_message=False,
    bad_words=[], documents=[], logits_processors=[], return_token_ids=False,
    return_tokens_as_token_ids=False, typical_p=1, top_a=0, min_new_tokens=0,
) | dict.fromkeys((
    "audio", "moderation", "allowed_token_ids", "truncate_prompt_tokens", "prompt_logprobs",
    "prompt_embeds", "chat_template", "thinking_token_budget", "thinking_budget", "lora_path",
    "structural_tag", "guided_json", "guided_regex", "guided_choice",
    "guided_grammar", "json_schema", "regex", "ebnf", "grammar", "custom_logit_processor",
))  # fmt: skip
# This API's names for GenerateRequest's fields, where they differ.
_PARAMS = dict(text="prompt", json_schema="response_format", prompt_logprobs="logprobs")
_CHAT_PARAMS = _PARAMS | dict(chat="messages", prompt="messages", logprobs="top_logprobs")
TOOL_CHOICES = dict(
    auto=pb.TOOL_CHOICE_UNSPECIFIED, none=pb.TOOL_CHOICE_NONE, required=pb.TOOL_CHOICE_REQUIRED
)
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_EMPTY_IS_ABSENT = BeforeValidator(lambda value: None if value == {} else value)


class Batch(NamedTuple):
    """A parsed request. It keeps nothing else of the body, whose Python objects are far larger."""

    requests: list[pb.GenerateRequest]  # one for each choice: `n` for each prompt in turn
    sizes: list[int]  # for each prompt, the bytes of one of its requests
    n: int
    stream: bool
    include_usage: bool
    echo: bool
    echo_only: bool  # max_tokens is 0; one token is still generated, and is not shown
    params: dict[str, str]


def _as_list(value: Any) -> Any:
    return [value] if value and isinstance(value, str) else value or []


class JsonSchema(Tolerant):
    definition: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def schema_text(self) -> str:
        if self.type != "json_schema":
            schema = self.definition or {"type": "object"}
            return json_text.dumps(schema) if self.type == "json_object" else ""
        if not self.json_schema or self.json_schema.definition is None:
            param = "response_format.json_schema" + (".schema" if self.json_schema else "")
            raise ApiError(f"{param} is required", param)
        return json_text.dumps(self.json_schema.definition)


class OutputFormat(JsonSchema):
    """Structured output, as the Responses and Messages APIs ask for it."""

    type: Literal["text", "json_object", "json_schema"]

    def schema_text(self, path: str) -> str:
        if self.type == "json_schema" and self.definition is None:
            raise ApiError(f"{path}.schema is required", f"{path}.schema")
        schema = {"type": "object"} if self.definition is None else self.definition
        return "" if self.type == "text" else json_text.dumps(schema)


class StreamOptions(Tolerant):
    include_usage: bool = False


class Thinking(Tolerant):
    type: Literal["enabled", "disabled"]
    clear_thinking: bool | None = None
    budget_tokens: Unsupported = None


class Reasoning(Tolerant):
    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Unsupported = None


class ModelRequest(Tolerant):
    """A body that may name the model. Validate it with the served names as its context."""

    model: str = ""

    @field_validator("model")
    @classmethod
    def _is_served(cls, name: str, info: ValidationInfo) -> str:
        return name and check_model(name, tuple(info.context or ()))


class BaseRequest(ModelRequest, extra="allow"):
    """The options that every generating route takes."""

    PARAMS: ClassVar[dict[str, str]] = _PARAMS
    NO_OPS: ClassVar[dict[str, Any]] = _NO_OPS | {"add_special_tokens": True}

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = Field(None, ge=1)
    seed: Int | None = Field(None, ge=-1 << 63, lt=1 << 64)
    temperature: Float32 | None = None
    top_p: Float32 | None = None
    top_k: Int | None = Field(None, ge=-1, le=UINT32)
    min_p: Float32 | None = None
    repetition_penalty: Float32 | None = None
    presence_penalty: Float32 | None = None
    frequency_penalty: Float32 | None = None
    logit_bias: dict[str, Float32 | None] = Field({})
    stop: Annotated[Items[str], BeforeValidator(_as_list)] = Field([])
    stop_token_ids: Items[Annotated[int, Field(ge=0, le=UINT32)]] = Field([])
    min_tokens: Count = 0
    ignore_eos: bool = False
    cache_salt: str = ""
    response_format: Annotated[ResponseFormat | None, _EMPTY_IS_ABSENT] = None
    structured_outputs: Annotated[StructuredOutputs | None, _EMPTY_IS_ABSENT] = None
    priority: Int = Field(0, ge=-1 << 63, lt=1 << 63)
    n: Int = Field(1, ge=1, le=MAX_N)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _has_token_keys(cls, bias: Any) -> Any:
        keys = bias if isinstance(bias, dict) else ()
        if len(keys) > MAX_BIASES:
            raise ValueError(f"has {len(keys)} tokens; the limit is {MAX_BIASES}")
        if not all(key.isdecimal() and len(key) < 10 for key in keys):
            raise ValueError("must have token ids as its keys")
        return bias

    @classmethod
    def parse(cls, source: bytes, served_names: tuple[str, ...]) -> Batch:
        """Parses a body, or raises ApiError. Safe to call in any thread."""
        return parse_body(cls, source, served_names).batch()

    def batch(self) -> Batch:
        try:
            return self._batch()
        except RecursionError:
            raise ApiError("the body is nested too deeply") from None

    def _batch(self) -> Batch:
        max_tokens = self.max_completion_tokens or self.max_tokens
        shared, prompts = self._shared(1 if max_tokens == 0 else max_tokens), list(self._prompts())
        sizes = [prompt.ByteSize() + shared.ByteSize() for prompt in prompts]
        yield_gil(sum(sizes))
        count = len(prompts) * self.n
        if count > MAX_CHOICES or (count > 1 and sum(sizes) * self.n > MAX_TOTAL_BYTES):
            limit = f"{MAX_CHOICES} choices and {MAX_TOTAL_BYTES >> 20} MiB"
            raise ApiError(f"n times the prompts is past the limit of {limit}", "n")
        choices = []
        for prompt in prompts:
            for index in range(self.n):
                choices.append(choice := pb.GenerateRequest())
                choice.MergeFrom(shared)
                choice.MergeFrom(prompt)
                if self.seed is not None:
                    choice.sampling.seed = (self.seed + index) % (1 << 64)
        yield_gil(sum(sizes))
        params = self.PARAMS | (structured_outputs.PARAMS if self.structured_outputs else {})
        usage, echo = self.stream_options.include_usage, getattr(self, "echo", False)
        return Batch(choices, sizes, self.n, self.stream, usage, echo, max_tokens == 0, params)

    def _prompts(self) -> Iterator[pb.GenerateRequest]:
        raise NotImplementedError

    def _shared(self, max_tokens: int | None) -> pb.GenerateRequest:
        extra = self.model_extra or {}
        for name, no_op in (self.NO_OPS | {"best_of": self.n}).items():
            if extra.get(name, no_op) != no_op:
                raise ApiError(f"{name} is not supported", name, code=UNSUPPORTED)
        sampling = self.model_dump(include=set(pb.Sampling.DESCRIPTOR.fields_by_name) - {"seed"})
        sampling["top_k"] = self.top_k and max(self.top_k, 0)  # -1 means all, as 0 does
        sampling["logit_bias"] = {int(token): bias or 0 for token, bias in self.logit_bias.items()}
        stops = self.model_dump(include={"stop", "stop_token_ids", "ignore_eos", "min_tokens"})
        return pb.GenerateRequest(
            sampling=pb.Sampling(**sampling),
            stopping=pb.Stopping(max_tokens=max_tokens, **stops),
            cache_salt=self.cache_salt,
            priority=self.priority,
            **self._structure(),
        )

    def _structure(self) -> dict[str, Any]:
        schema = self.response_format.schema_text() if self.response_format else ""
        if schema and self.structured_outputs:
            raise ApiError("give structured_outputs or response_format", "structured_outputs")
        return (
            self.structured_outputs.fields() if self.structured_outputs else {"json_schema": schema}
        )


class CompletionRequest(BaseRequest):
    """The body of POST /v1/completions."""

    max_tokens: Count | None = 16
    echo: bool = False
    logprobs: Count | None = None
    prompt: Any = None  # protobuf checks token ids as it packs them, which saves a copy

    def _prompts(self) -> Iterator[pb.GenerateRequest]:
        if self.max_tokens == 0 and not self.echo:
            raise ApiError("max_tokens must be at least 1, or 0 with echo", "max_tokens")
        given, scores = self.prompt, self.logprobs if self.echo else None
        several = isinstance(given, list) and given and isinstance(given[0], str | list)
        for prompt in given[: MAX_CHOICES + 1] if several else [given]:
            request = pb.GenerateRequest(logprobs=self.logprobs, prompt_logprobs=scores)
            try:
                if isinstance(prompt, list):
                    request.tokens.ids.extend(prompt)
                else:
                    request.text = prompt
            except (TypeError, ValueError):
                message = "prompt must be a string, a list of token ids, or a list of either"
                raise ApiError(message, "prompt") from None
            yield request


class BaseChatRequest(BaseRequest):
    """The options that the chat, Responses and Messages APIs share."""

    PARAMS = _CHAT_PARAMS | {"chat.template_kwargs": "chat_template_kwargs"}
    NO_OPS = _NO_OPS | {"add_special_tokens": False}

    max_tokens: Count | None = Field(None, ge=1)
    chat_template_kwargs: dict[str, Any] = Field({})

    def _chat_request(self, **chat: Any) -> pb.GenerateRequest:
        return pb.GenerateRequest(
            chat=dict(chat, parse_reply=True, stream_tool_calls=True),
            stopping=pb.Stopping(max_tokens_is_ceiling=True),
        )

    def _template_kwargs(self, enabled: bool | None, effort: Effort | None, **more: Any) -> str:
        """Turns the hosted APIs' reasoning switches into chat template variables."""
        if enabled is None and effort:
            enabled = effort != "none"
        switches = dict(more, reasoning_effort=effort)
        if "thinking" not in self.chat_template_kwargs:
            switches["enable_thinking"] = enabled
        variables = {name: value for name, value in switches.items() if value is not None}
        variables |= self.chat_template_kwargs
        return json_text.dumps(variables) if variables else ""


class ChatRequest(BaseChatRequest):
    """The body of POST /v1/chat/completions."""

    logprobs: bool = False
    top_logprobs: Count = 0
    messages: Items[Message]
    tools: Items[Tool] = Field([])
    tool_choice: str | Tool = "auto"
    parallel_tool_calls: bool | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Thinking | None = None

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _mode_or_function(cls, choice: Any) -> str | Tool:
        if not isinstance(choice, dict) and str(choice) not in TOOL_CHOICES:
            raise ValueError(f"must be {', '.join(TOOL_CHOICES)} or a function")
        return Tool.model_validate(choice) if isinstance(choice, dict) else choice

    def _prompts(self) -> Iterator[pb.GenerateRequest]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        if not (self.add_generation_prompt or self.continue_final_message):
            message = "add_generation_prompt can be false only with continue_final_message"
            raise ApiError(message, "add_generation_prompt", code=UNSUPPORTED)
        refuse_attachments(self.messages, "messages")
        choice = self.tool_choice
        request = self._chat_request(
            messages=map(Message.to_proto, self.messages),
            tools=map(Tool.definition, self.tools),
            tool_choice=TOOL_CHOICES["required" if isinstance(choice, Tool) else choice],
            required_tool=choice.function.name if isinstance(choice, Tool) else "",
            parallel_tool_calls=self.parallel_tool_calls,
            continue_final_message=self.continue_final_message,
            template_kwargs=self._switches(),
        )
        if self.logprobs:
            request.logprobs = self.top_logprobs
        yield request

    def _switches(self) -> str:
        """The most specific switch wins: `thinking`, then an effort, then `enable_thinking`."""
        effort, enabled = self.reasoning_effort or self.reasoning.effort, self.reasoning.enabled
        if self.thinking:
            enabled = self.thinking.type == "enabled"
        elif enabled is None and not effort:
            enabled = self.enable_thinking
        clear_thinking = self.thinking and self.thinking.clear_thinking
        return self._template_kwargs(enabled, effort, clear_thinking=clear_thinking)


def check_model(name: str, served: tuple[str, ...]) -> str:
    if name not in served:
        message = (
            f"the model {name[:200]} does not exist here; this service has {', '.join(served)}"
        )
        raise ApiError(message, "model", 404, "model_not_found")
    return name
