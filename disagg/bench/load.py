"""The load generator: sends conversations of random tokens, and times every request."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from disagg.client import AsyncClient, RequestError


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
    cached_tokens: int = 0
    stages: dict[str, float] = field(default_factory=dict)
    error: str | None = None


class Load:
    def __init__(
        self,
        client: AsyncClient,
        workload: Workload,
        vocab_size: int,
        on_done: Callable[[int], None],
    ) -> None:
        """`on_done` is told how many more requests have ended, or will not be sent."""
        self._client, self._workload, self._on_done = client, workload, on_done
        self._vocabulary, self._timings = range(vocab_size), list[Timing]()
        self._began = 0.0

    async def run(self) -> tuple[list[Timing], float]:
        """Sends the workload. Returns each request's timing, and the run's seconds."""
        workload, rng = self._workload, random.Random(self._workload.seed)
        prefix = rng.choices(self._vocabulary, k=workload.shared_prefix)
        open_slots = asyncio.Semaphore(workload.concurrency or workload.conversations)
        self._began, due = time.perf_counter(), 0.0
        async with asyncio.TaskGroup() as group:
            for _ in range(workload.conversations):
                await asyncio.sleep(due - self._now())
                await open_slots.acquire()
                # Time spent waiting for the concurrency limit counts toward TTFT.
                arrived = due if workload.rate else None
                task = group.create_task(self._converse(prefix, rng.getrandbits(64), arrived))
                task.add_done_callback(lambda _: open_slots.release())
                due += rng.expovariate(workload.rate) if workload.rate else 0
        return self._timings, self._now()

    async def _converse(self, prefix: list[int], seed: int, arrived: float | None) -> None:
        workload, rng, tokens = self._workload, random.Random(seed), list(prefix)
        for turn in range(workload.turns):
            new = workload.turn_tokens if turn else workload.input_tokens - len(prefix)
            tokens += rng.choices(self._vocabulary, k=new)
            timing = Timing(turn, self._now() if turn or arrived is None else arrived, len(tokens))
            self._timings.append(timing)
            try:
                tokens += await self._reply(tokens, rng.getrandbits(63), timing)
            except RequestError as error:
                timing.error = str(error)
                return self._on_done(workload.turns - turn)
            self._on_done(1)

    async def _reply(self, prompt: list[int], seed: int, timing: Timing) -> list[int]:
        workload, reply = self._workload, list[int]()
        async for response in self._client.stream(
            prompt,
            max_tokens=workload.output_tokens,
            ignore_eos=True,
            temperature=workload.temperature,
            seed=seed,
        ):
            timing.arrivals += [self._now()] * len(response.token_ids)
            reply += response.token_ids
        timing.cached_tokens = response.finish.usage.cached_tokens
        timing.stages = dict(response.finish.stage_seconds)
        return reply

    def _now(self) -> float:
        return time.perf_counter() - self._began
