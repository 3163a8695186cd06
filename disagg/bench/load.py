"""The load generator: sends conversations of random tokens, and times every request."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from disagg.bench.backends import Backend, Model
from disagg.common.errors import DisaggError


@dataclass(frozen=True)
class Workload:
    """The shape of the load."""

    conversations: int
    concurrency: int | None  # the most that are open at once
    rate: float | None  # they arrive as a Poisson process of this many a second; None: at once
    input_tokens: int  # of the first turn, its shared prefix included
    output_tokens: int
    shared_prefix: int
    turns: int
    turn_tokens: int  # what each later turn adds to the last one's prompt and reply
    temperature: float
    seed: int

    @property
    def longest(self) -> int:
        later = (self.turns - 1) * (self.turn_tokens + self.output_tokens)
        return self.input_tokens + self.output_tokens + later


@dataclass
class Timing:
    """The timing of one request, in seconds from the start of the run."""

    turn: int
    sent: float
    prompt_tokens: int
    arrivals: list[float] = field(default_factory=list)  # of each token
    cached_tokens: int | None = None  # None if the server does not say
    stages: dict[str, float] = field(default_factory=dict)
    error: str | None = None


class Sender:
    """Sends requests, and keeps their timings."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._began, self.timings = backend, 0.0, list[Timing]()

    def start(self) -> None:
        self._began = time.perf_counter()

    def now(self) -> float:
        return time.perf_counter() - self._began

    async def wait_until(self, due: float) -> None:
        if due > self.now():  # or requests that are due together would go one by one
            await asyncio.sleep(due - self.now())

    def open(self, turn: int, prompt_tokens: int, arrived: float | None) -> Timing:
        """Starts timing a request, from when it `arrived` if that was before now."""
        self.timings.append(Timing(turn, self.now() if arrived is None else arrived, prompt_tokens))
        return self.timings[-1]

    async def send(
        self, timing: Timing, prompt: list[int], max_tokens: int, temperature: float, seed: int
    ) -> list[int]:
        """Returns the reply's tokens, if the server gives them. A failure goes in `timing`."""
        try:
            reply = await self._backend.complete(prompt, max_tokens, temperature, seed)
        except DisaggError as error:
            timing.error = str(error)
            return []
        timing.arrivals = [arrival - self._began for arrival in reply.arrivals]
        timing.cached_tokens, timing.stages = reply.cached_tokens, reply.stages
        return reply.token_ids


class Load:
    def __init__(self, backend: Backend, model: Model, workload: Workload) -> None:
        if (limit := model.max_model_len) and workload.longest > limit:
            raise DisaggError(f"a conversation has {workload.longest} tokens, but {limit} fit")
        self._sender, self._workload = Sender(backend), workload
        self._vocabulary = range(model.vocab_size)
        self.requests = workload.conversations * workload.turns

    async def run(self, on_done: Callable[[int], None]) -> tuple[list[Timing], float]:
        """Returns each request's timing, and the run's seconds. `on_done` is told how many more
        requests have ended, or will not be sent."""
        workload, rng, sender = self._workload, random.Random(self._workload.seed), self._sender
        prefix = rng.choices(self._vocabulary, k=workload.shared_prefix)
        open_slots, due = asyncio.Semaphore(workload.concurrency or workload.conversations), 0.0
        sender.start()
        async with asyncio.TaskGroup() as group:
            for _ in range(workload.conversations):
                await sender.wait_until(due)
                await open_slots.acquire()
                # Time spent waiting for the concurrency limit counts toward TTFT.
                arrived, seed = due if workload.rate else None, rng.getrandbits(64)
                task = group.create_task(self._converse(prefix, seed, arrived, on_done))
                task.add_done_callback(lambda _: open_slots.release())
                due += rng.expovariate(workload.rate) if workload.rate else 0
        return sender.timings, sender.now()

    def figures(self) -> dict[str, Any]:
        return {}

    async def _converse(
        self, prefix: list[int], seed: int, arrived: float | None, on_done: Callable[[int], None]
    ) -> None:
        workload, rng, tokens = self._workload, random.Random(seed), list(prefix)
        for turn in range(workload.turns):
            new = workload.turn_tokens if turn else workload.input_tokens - len(prefix)
            tokens += rng.choices(self._vocabulary, k=new)
            timing = self._sender.open(turn, len(tokens), None if turn else arrived)
            reply = await self._sender.send(
                timing, tokens, workload.output_tokens, workload.temperature, rng.getrandbits(63)
            )
            if timing.error:
                return on_done(workload.turns - turn)
            tokens += reply or rng.choices(self._vocabulary, k=len(timing.arrivals))
            on_done(1)
