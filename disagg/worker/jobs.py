"""Turns a worker's gRPC jobs into engine requests, and limits its queue."""

import asyncio
import time
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import grpc
import numpy as np

from disagg.common.logs import fields, request_log
from disagg.common.rpc import CallError
from disagg.engine.request import (
    Event,
    LogitBias,
    PromptLogprobArrays,
    Request,
    Route,
    SamplingParams,
    Token,
)
from disagg.engine.sampling.grammar import GrammarState
from disagg.engine.thread import EngineThread
from disagg.v1.inference_pb2 import PromptLogprobs, Sampling, TokenLogprobs
from disagg.v1.worker_pb2 import Job
from disagg.worker.grammars import Grammars

_SCORES_AT_ONCE = 4096


@dataclass
class Jobs:
    """Admits jobs to one engine. A job's KV cache lives as long as its `open` block, and until any
    time that it is given in `held_until`."""

    thread: EngineThread
    max_queue: int
    grammars: Grammars
    draining: bool = False
    relayed: int = 0  # open jobs that only a prefill worker runs
    held_until: dict[Request, float] = field(default_factory=dict)  # by time.monotonic

    @contextmanager
    def open(
        self,
        job: Job,
        route: Route,
        grammar_state: GrammarState | None,
        accepted_before: bool = False,
        local_from: int | None = None,
        borrowed_pages: int = 0,
    ) -> Iterator[tuple[Request, asyncio.Queue[Event]]]:
        self.check(job, route, accepted_before)
        request = request_of(job, grammar_state, self.thread.engine.runner.model.vocab_size)
        request.route, request.local_from = route, local_from
        request.borrowed_pages = borrowed_pages
        about = fields(request_id=job.request_id, route=route.name.lower(), tokens=len(job.tokens))
        request_log.info("request taken", extra=about)
        inbox = self.thread.add(request)
        try:
            yield request, inbox
        finally:
            self._remove(request, self.held_until.pop(request, 0))

    def check(self, job: Job, route: Route, accepted_before: bool = False) -> None:
        """Raises CallError if `open` would refuse the job."""
        if self.draining:
            raise CallError(grpc.StatusCode.UNAVAILABLE, "this worker is draining")
        self._check_job(job, route)
        if not accepted_before:
            self._check_queue()

    def _remove(self, request: Request, when: float) -> None:
        if (left := when - time.monotonic()) > 0:  # asked again, since a timer may be early
            asyncio.get_running_loop().call_later(max(left, 0.001), self._remove, request, when)
        else:
            self.thread.remove(request)

    def _check_job(self, job: Job, route: Route) -> None:
        engine = self.thread.engine
        total = job.prompt_length + job.max_tokens
        if not 0 < job.prompt_length <= len(job.tokens) < total:
            raise CallError(grpc.StatusCode.INVALID_ARGUMENT, "the job has nothing to generate")
        highest = np.asarray(job.tokens, np.uint32).max()
        if max([highest, *job.sampling.logit_bias]) >= engine.runner.model.vocab_size:
            raise CallError(grpc.StatusCode.INVALID_ARGUMENT, "a token is outside the vocabulary")
        needed = len(job.tokens) if route is Route.EXPORT else total
        if needed > engine.max_model_len:
            message = f"{needed} tokens do not fit this worker's {engine.max_model_len}"
            raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)

    def _check_queue(self) -> None:
        scheduler = self.thread.engine.scheduler
        # The scheduler's queue lags by a step, so the count of open calls bounds a burst.
        crowded = self.thread.open_requests >= scheduler.slots.capacity + self.max_queue
        if crowded or len(scheduler.waiting) - scheduler.passed_over >= max(self.max_queue, 1):
            message = f"the queue is full (--max-queue {self.max_queue})"
            raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)


def request_of(job: Job, grammar_state: GrammarState | None, vocab_size: int) -> Request:
    tokens = np.asarray(job.tokens, np.uint32)  # a list of a long prompt takes 10 ms
    request = Request(
        tokens=array("I", tokens.tobytes()),
        prompt_length=job.prompt_length,
        max_tokens=job.max_tokens,
        sampling=_sampling(job, vocab_size),
        stop_tokens=frozenset(job.stop_tokens),
        logprobs=job.logprobs if job.HasField("logprobs") else None,
        priority=job.priority,
        salt=job.cache_salt,
        grammar_state=grammar_state,
    )
    if job.HasField("prompt_logprobs") and not request.output_length:
        request.prompt_logprobs = PromptLogprobArrays.blank(len(tokens) - 1, job.prompt_logprobs)
    return request


def _sampling(job: Job, vocab_size: int) -> SamplingParams:
    values = {name: getattr(job.sampling, name) for name in Sampling.DESCRIPTOR.fields_by_name}
    values["logit_bias"] = _bias(job.sampling.logit_bias)
    stops = [token for token in job.stop_tokens if token < vocab_size] if job.min_tokens else ()
    barred = np.array(stops, np.int64) if stops else None
    return SamplingParams(**values, min_tokens=job.min_tokens, barred_stops=barred)


def _bias(by_token: Mapping[int, float]) -> LogitBias | None:
    bias = dict(by_token)
    arrays = np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32)
    return LogitBias(*arrays) if bias else None


def prompt_logprobs_of(scores: PromptLogprobArrays) -> PromptLogprobs:
    """Millions of them take long, so this goes by slices, between which other threads can run."""
    if not np.isfinite(scores.logprobs).all():
        raise CallError(grpc.StatusCode.INTERNAL, "the model produced non-finite logits")
    message = PromptLogprobs()
    for name, column in scores._asdict().items():
        for part in np.array_split(column.ravel(), 1 + column.size // _SCORES_AT_ONCE):
            getattr(message, name).extend(part.tolist())
    return message


def logprobs_of(token: Token) -> TokenLogprobs | None:
    if token.logprob is None:
        return None
    return TokenLogprobs(
        logprob=token.logprob, top_ids=token.top_ids, top_logprobs=token.top_logprobs
    )
