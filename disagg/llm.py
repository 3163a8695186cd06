"""`disagg.LLM`: offline inference in this process, with no Ray and no ports."""

import difflib
import gc
import json
import logging
import random
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from os import PathLike
from typing import Any, Self

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from disagg.common import hub
from disagg.common.errors import ConfigError
from disagg.common.rpc import CallError
from disagg.common.settings import EngineConfig, ServeConfig
from disagg.common.settings_base import Group, about
from disagg.common.spellings import accepted_names
from disagg.engine.engine import Engine
from disagg.engine.startup.builder import start_engine
from disagg.gateway.api.errors import ApiError
from disagg.gateway.api.openai.requests import BaseRequest, ChatRequest, CompletionRequest
from disagg.gateway.model_info import load_model_info
from disagg.gateway.sampling_defaults import NEUTRAL
from disagg.offline.batch import Batches, Entry
from disagg.offline.outputs import RequestOutput
from disagg.offline.params import SamplingParams
from disagg.v1.inference_pb2 import GenerateRequest
from disagg.worker.grammars import Grammars

log = logging.getLogger(__name__)

# Text, token ids, or as in vLLM {"prompt": text} or {"prompt_token_ids": ids}.
Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None

_UNSET: dict[str, Any] = dict.fromkeys(NEUTRAL)  # which leaves the model's defaults
_FIELDS = {
    name: field
    for name, field in ServeConfig.__dataclass_fields__.items()
    if name in EngineConfig.__dataclass_fields__
    or about(field).group in (Group.MODEL, Group.PARALLELISM)
}


class LLM:
    """A model on one device, for batch jobs and evaluations.

    `settings` are the flags of `disagg serve` that concern the model and its engine, with
    underscores, under our names or vLLM's. A bad one raises ConfigError.
    """

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        config = _configure(str(model), settings)
        config, folder = hub.pin(config)
        model_info = load_model_info(folder, config)[0]
        # Steps run on one thread of their own, so that Ctrl-C never lands inside one.
        self._thread = ThreadPoolExecutor(1, "engine")
        engine = start_engine(config, folder)[0]
        grammars = Grammars.load(config, folder, engine.runner.model.vocab_size)
        self._batches: Batches | None = Batches(engine, model_info, grammars)
        self._engine: Engine | None = engine
        self._seeds = None if config.seed is None else random.Random(config.seed)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        priority: Sequence[int] | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continues one prompt or a list of them, and returns an output for each, in order.

        A bad prompt or parameter raises ValueError before anything runs. `use_tqdm` shows a
        progress bar on a terminal."""
        listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if listed and not isinstance(listed[0], Iterable):  # the token ids of one prompt
            listed = [listed]
        bodies = [
            dict(prompt=[_unwrapped(prompt)], priority=urgency)
            for prompt, urgency in zip(listed, _each("priority", priority, listed), strict=True)
        ]
        return self._run(CompletionRequest, bodies, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answers one conversation or a list of them. Messages and tools are the OpenAI API's."""
        chats = [messages] if messages and isinstance(messages[0], Mapping) else messages
        shared = dict(
            tools=tools,
            tool_choice=tool_choice,
            chat_template_kwargs=chat_template_kwargs,
            continue_final_message=continue_final_message,
        )
        bodies = [{"messages": chat, **shared} for chat in chats]
        return self._run(ChatRequest, bodies, sampling_params, use_tqdm)

    def close(self) -> None:
        """Frees the model and its KV cache."""
        self._thread.shutdown()
        if self._engine:
            self._engine.close()
        self._batches = self._engine = None
        gc.collect()  # the engine has cycles
        torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(
        self, kind: type[BaseRequest], bodies: list[dict[str, Any]], params: Params, show: bool
    ) -> list[RequestOutput]:
        if (batches := self._batches) is None:
            raise ValueError("this LLM is closed")
        params = SamplingParams(**_UNSET) if params is None else params
        groups: list[list[Entry]] = []
        for body, own in zip(bodies, _each("sampling_params", params, bodies), strict=True):
            try:
                groups.append([batches.prepare(r) for r in self._requests(kind, body, own)])
            except (ApiError, CallError, TypeError, ValueError) as error:
                raise ValueError(f"prompt {len(groups)}: {error}") from None
        entries, console = [entry for group in groups for entry in group], Console(stderr=True)
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        cancelled, hidden = threading.Event(), not (show and console.is_terminal)
        with Progress(*columns, console=console, disable=hidden) as progress:
            advance = partial(progress.advance, progress.add_task("generating", total=len(entries)))
            try:
                self._thread.submit(batches.run, entries, advance, cancelled).result()
            finally:
                cancelled.set()
                if self._engine:  # the disk tier's writes go on after the last reply
                    self._thread.submit(self._engine.settle)
        return [_output(body, group, batches) for body, group in zip(bodies, groups, strict=True)]

    def _requests(
        self, kind: type[BaseRequest], body: dict[str, Any], params: SamplingParams
    ) -> list[GenerateRequest]:
        """A request for each of `n` replies, read as the OpenAI API would read it."""
        options = asdict(params)
        scores = GenerateRequest(
            logprobs=options.pop("logprobs"), prompt_logprobs=options.pop("prompt_logprobs")
        )
        if self._seeds and params.seed is None:  # so that the `seed` setting repeats a run
            options["seed"] = self._seeds.getrandbits(64)
        requests = kind.parse(json.dumps(body | options, default=_plain).encode(), ()).requests
        for request in requests:
            request.MergeFrom(scores)
            if params.max_tokens is None:
                request.stopping.ClearField("max_tokens")
            request.stopping.max_tokens_is_ceiling = True
            if request.HasField("chat"):
                request.chat.stream_tool_calls = False
        return requests


def _configure(model: str, settings: dict[str, Any]) -> ServeConfig:
    names = accepted_names(_FIELDS)
    for name in settings:
        if name not in names:
            nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.8)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise TypeError(f"LLM has no setting {name!r}{hint}")
    notes = list[str]()
    plain = {name: str(x) if isinstance(x, PathLike) else x for name, x in settings.items()}
    config = ServeConfig.load(None, {"model": model, **plain}, notes.append)
    if config.ranks("decode") > 1:
        raise ConfigError(
            "LLM runs on one device: for several, start `disagg serve` and use disagg.client"
        )
    for line in notes:
        log.warning("%s", line)
    return config


def _each(name: str, value: Any, prompts: Sequence[Any]) -> Sequence[Any]:
    """A value for each prompt, from one for all or a list."""
    if not isinstance(value, Sequence):
        return [value] * len(prompts)
    if len(value) != len(prompts):
        raise ValueError(f"{name} has {len(value)} entries for {len(prompts)} prompts")
    return value


def _unwrapped(prompt: Prompt) -> Any:
    if isinstance(prompt, Mapping) and set(prompt) in ({"prompt"}, {"prompt_token_ids"}):
        return next(iter(prompt.values()))
    return prompt


def _plain(value: Any) -> Any:
    """An array or a tensor, or one of its numbers, for JSON."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"cannot use a {type(value).__name__} here")
    return value.tolist()


def _output(body: dict[str, Any], group: list[Entry], batches: Batches) -> RequestOutput:
    (prompt,), job = body.get("prompt", [None]), group[0].completion.job
    text = prompt if isinstance(prompt, str) else None
    output = RequestOutput(text, job.tokens[: job.prompt_length])
    for entry in group:
        output.add(
            entry.reply(), entry.error, job.HasField("logprobs"), batches.model_info.tokenizer
        )
    return output
