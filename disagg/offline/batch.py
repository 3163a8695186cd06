"""Runs a batch of requests on an engine in this process, with the gateway's output processing."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from io import StringIO

from disagg.common.metrics import GatewayMetrics
from disagg.common.rpc import CallError
from disagg.engine.engine import Engine
from disagg.engine.request import Admitted, Event, Failed, Request, Sampled
from disagg.gateway.completion import Completion
from disagg.gateway.model_info import ModelInfo
from disagg.gateway.validation import Limits, prepare
from disagg.v1.inference_pb2 import GenerateRequest, GenerateResponse
from disagg.v1.worker_pb2 import DecodeEvent
from disagg.worker.grammars import Grammars
from disagg.worker.jobs import logprobs_of, prompt_logprobs_of, request_of

log = logging.getLogger(__name__)


@dataclass
class Entry:
    """A validated request, and its reply so far."""

    completion: Completion
    merged: GenerateResponse = field(default_factory=GenerateResponse)  # but for its strings
    text: StringIO = field(default_factory=StringIO)
    reasoning: StringIO = field(default_factory=StringIO)
    cached_tokens: int = 0
    error: str = ""

    def add(self, response: GenerateResponse) -> None:
        self.merged.MergeFrom(response)
        self.text.write(response.text)
        self.reasoning.write(response.reasoning)

    def reply(self) -> GenerateResponse:
        self.merged.text, self.merged.reasoning = self.text.getvalue(), self.reasoning.getvalue()
        return self.merged


class Batches:
    def __init__(self, engine: Engine, model_info: ModelInfo, grammars: Grammars) -> None:
        self._engine, self._grammars, self.model_info = engine, grammars, model_info
        self._limits = Limits(engine.runner.model.vocab_size, engine.max_model_len)
        self._metrics, self._woken = GatewayMetrics(), threading.Event()
        engine.bitmasks.wake = self._woken.set

    def prepare(self, request: GenerateRequest) -> Entry:
        """Validates and tokenizes a request, or raises CallError."""
        job, parser = prepare(request, self.model_info, self._limits)
        tokenizer, now = self.model_info.tokenizer, time.perf_counter()
        return Entry(Completion(request, job, tokenizer, self._metrics, now, 0.0, parser))

    def run(
        self, entries: Sequence[Entry], on_done: Callable[[], object], cancelled: threading.Event
    ) -> None:
        """Fills in the entries. One that fails gets an `error`, and the others go on."""
        scheduler, running = self._engine.scheduler, dict[Request, Entry]()
        left = deque(sorted(entries, key=lambda entry: entry.completion.job.priority))
        try:
            while (left or running) and not cancelled.is_set():
                # Enough to keep every slot busy. Each may hold a compiled grammar.
                while left and len(running) < 2 * scheduler.slots.capacity:
                    if request := self._submit(entry := left.popleft()):
                        running[request] = entry
                    else:
                        on_done()
                self._woken.clear()
                steps = list(self._engine.step())
                for request, event in (pair for events in steps for pair in events):
                    if request in running and _accept(running[request], request, event):
                        scheduler.remove(request)
                        del running[request]
                        on_done()
                if running and not steps:  # all wait for their grammar bitmasks
                    self._woken.wait()
        finally:
            for request in running:
                scheduler.remove(request)

    def _submit(self, entry: Entry) -> Request | None:
        job = entry.completion.job
        try:
            grammar_state = self._grammars.compile(job.grammar, []) if job.grammar else None
        except CallError as error:
            _fail(entry, str(error))
            return None
        request = request_of(job, grammar_state, self._limits.vocab_size)
        self._engine.scheduler.add(request)
        return request


def _accept(entry: Entry, request: Request, event: Event) -> bool:
    """Takes an event into a request's reply, and returns whether that has ended."""
    if isinstance(event, Admitted):
        entry.cached_tokens = event.cached_tokens
    elif isinstance(event, Failed):
        _fail(entry, event.reason)
    elif isinstance(event, Sampled):
        finish = f"FINISH_REASON_{event.finish.upper()}" if event.finish else None
        message = DecodeEvent(
            token_ids=[event.token.id], finish=finish, cached_tokens=entry.cached_tokens
        )
        if logprobs := logprobs_of(event.token):
            message.logprobs.append(logprobs)
        try:
            if not entry.merged.token_ids and (scores := request.prompt_logprobs):
                message.prompt_logprobs.CopyFrom(prompt_logprobs_of(scores))
        except CallError as error:
            _fail(entry, str(error))
        else:
            entry.add(entry.completion.accept(message))
    return bool(entry.error) or entry.merged.HasField("finish")


def _fail(entry: Entry, reason: str) -> None:
    log.warning("a request failed: %s", reason)
    entry.error = reason
