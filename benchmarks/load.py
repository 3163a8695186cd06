"""Greedy requests for random prompts, straight into an engine."""

import time
from collections.abc import Callable
from itertools import count

import numpy as np
import torch

from disagg.engine.engine import Engine
from disagg.engine.request import Failed, Request

SETTLING_STEPS = 8


class Load:
    def __init__(self, engine: Engine, timed_steps: int, profile: bool = False) -> None:
        self._engine, self._steps, self._profile = engine, timed_steps, profile
        self._rng = np.random.default_rng(0)

    def first_token_ms(self, length: int) -> float:
        (request,) = self._add(1, length, 1)
        return 1e3 * self._time(lambda: request.output_length == 1)

    def step_ms(self, batch: int, context: int) -> float:
        requests = self.decoding(batch, context)
        milliseconds = self.time_steps(requests)
        for request in requests:
            self._engine.scheduler.remove(request)
        list(self._engine.step())
        return milliseconds

    def decoding(self, batch: int, context: int) -> list[Request]:
        """Requests that are all past their prompts, and go on until they are removed."""
        requests = self._add(batch, context, self._engine.max_model_len - context)
        self._run(lambda: requests[-1].output_length >= SETTLING_STEPS)
        return requests

    def time_steps(self, requests: list[Request]) -> float:
        """Milliseconds a step, in each of which every one of them decodes."""
        before, steps = [request.output_length for request in requests], count()
        seconds = self._time(lambda: next(steps) == self._steps, self._steps)
        gains = (r.output_length - had for r, had in zip(requests, before, strict=True))
        assert min(gains) >= self._steps
        return 1e3 * seconds / self._steps

    def tokens_per_s(self, count: int, length: int, new: int) -> float:
        requests, scheduler = self._add(count, length, new), self._engine.scheduler
        seconds = self._time(lambda: not scheduler.waiting and not scheduler.admitted)
        return sum(request.output_length for request in requests) / seconds

    def _add(self, count: int, length: int, new: int) -> list[Request]:
        prompts = self._rng.integers(self._engine.runner.model.vocab_size, size=(count, length))
        requests = [Request(prompt, length, new) for prompt in prompts.tolist()]
        for request in requests:
            self._engine.scheduler.add(request)
        return requests

    def _run(self, done: Callable[[], bool]) -> float:
        began = time.perf_counter()
        while not done():
            for events in self._engine.step():
                assert not any(isinstance(event, Failed) for _, event in events)
        return time.perf_counter() - began

    def _time(self, done: Callable[[], bool], steps: int = 1) -> float:
        if not self._profile:
            return self._run(done)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            seconds = self._run(done)
        kernels = [k for k in profile.key_averages() if k.device_time_total]
        print(f"{sum(k.device_time_total for k in kernels) / steps:10.1f} us of kernels:")
        for k in sorted(kernels, key=lambda k: -k.device_time_total):
            print(f"{k.device_time_total / steps:10.1f} {k.count / steps:6.1f} x {k.key[:110]}")
        return seconds
