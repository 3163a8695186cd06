"""Replays a trace, with random tokens that repeat wherever its block ids do."""

import asyncio
import random
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from disagg.bench.backends import Backend, Model
from disagg.bench.load import Sender, Timing
from disagg.bench.trace import Conversation, Turn, mix
from disagg.common.errors import DisaggError


@dataclass(frozen=True)
class Replay:
    """How a trace is replayed."""

    concurrency: int | None = None  # the most conversations that are open at once
    rate: float | None = None  # Poisson arrivals a second, of conversations that have no time
    turns: int | None = None  # the most steps of a conversation
    block_tokens: int | None = None  # for each block of the trace; None: as many as it had
    speedup: float = 1.0
    max_pause: float | None = None  # seconds, after the speedup
    page_size: int = 16  # of the unlimited cache that the service is compared with
    temperature: float = 0.0
    seed: int = 0


class _Scaled(NamedTuple):
    blocks: np.ndarray
    block_tokens: int
    input_tokens: int
    output_tokens: int


class TraceLoad:
    def __init__(
        self, backend: Backend, model: Model, trace: list[Conversation], replay: Replay
    ) -> None:
        self._model, self._replay, self._sender = model, replay, Sender(backend)
        self._trace = [self._shortened(conversation) for conversation in trace]
        self._trace.sort(key=lambda conversation: conversation.pause or 0)
        self._sent: list[tuple[_Scaled, Timing]] = []
        every = [self._scale(c, turn) for c in self._trace for turn in c.turns()]
        self.requests = sum(map(self._fits, every))
        self._too_long = len(every) - self.requests
        if not self.requests:
            limit = model.max_model_len
            raise DisaggError(f"no request fits the model's {limit} tokens: lower --block-tokens")

    async def run(self, on_done: Callable[[int], None]) -> tuple[list[Timing], float]:
        """Returns each request's timing, and the run's seconds."""
        replay, rng, sender = self._replay, random.Random(self._replay.seed), self._sender
        open_slots, due = asyncio.Semaphore(replay.concurrency or len(self._trace)), 0.0
        sender.start()
        async with asyncio.TaskGroup() as group:
            for conversation in self._trace:
                if conversation.pause is not None:
                    due = conversation.pause / replay.speedup
                await sender.wait_until(due)
                await open_slots.acquire()
                # Time spent waiting for the concurrency limit counts toward TTFT.
                by_clock = conversation.pause is not None and replay.speedup < np.inf
                arrived = due if replay.rate or by_clock else None
                task = group.create_task(
                    self._converse(conversation, rng.getrandbits(64), on_done, 0, arrived)
                )
                task.add_done_callback(lambda _: open_slots.release())
                due += rng.expovariate(replay.rate) if replay.rate else 0
        return sender.timings, sender.now()

    def figures(self) -> dict[str, Any]:
        """What an unlimited cache would compute of the prompts that were answered: all but the
        whole pages that an earlier one had, short of the last token."""
        seen, page, computed = set[int](), self._replay.page_size, 0
        for turn, timing in self._sent:
            if not timing.error:
                positions = np.arange(len(turn.blocks), dtype=np.uint64)
                prefixes = mix(turn.blocks + positions).cumsum().tolist()
                known = bisect_left(prefixes, True, key=lambda prefix: prefix not in seen)
                seen.update(prefixes[known:])
                cached = min(known * turn.block_tokens, turn.input_tokens - 1) // page * page
                computed += turn.input_tokens - cached
        return {"unlimited_cache_computed_tokens": computed, "too_long": self._too_long}

    async def _converse(
        self,
        conversation: Conversation,
        seed: int,
        on_done: Callable[[int], None],
        pause: float,
        arrived: float | None = None,
    ) -> None:
        rng, number = random.Random(seed), 0
        if pause / self._replay.speedup:
            await self._pause(pause)
        async with asyncio.TaskGroup() as group:
            for step in conversation.steps:
                seed = rng.getrandbits(63)
                if isinstance(step, Conversation):
                    group.create_task(self._converse(step, seed, on_done, step.pause or 0))
                elif self._fits(turn := self._scale(conversation, step)):
                    if number:
                        await self._pause(step.pause)
                    prompt, sender = self._prompt(turn), self._sender
                    timing = sender.open(number, len(prompt), None if number else arrived)
                    self._sent.append((turn, timing))
                    temperature = self._replay.temperature
                    await sender.send(timing, prompt, turn.output_tokens, temperature, seed)
                    number += 1
                    on_done(1)

    async def _pause(self, seconds: float) -> None:
        seconds, most = seconds / self._replay.speedup, self._replay.max_pause
        await asyncio.sleep(seconds if most is None else min(seconds, most))

    def _shortened(self, whole: Conversation) -> Conversation:
        steps = whole.steps[: self._replay.turns]
        steps = [step if isinstance(step, Turn) else self._shortened(step) for step in steps]
        return Conversation(whole.pause, whole.block_size, steps)

    def _scale(self, conversation: Conversation, turn: Turn) -> _Scaled:
        size = conversation.block_size
        each = self._replay.block_tokens or size
        output_tokens = max(round(turn.output_tokens * each / size), 1)
        return _Scaled(turn.blocks, each, -(-turn.input_tokens * each // size), output_tokens)

    def _fits(self, turn: _Scaled) -> bool:
        limit = self._model.max_model_len
        return limit is None or turn.input_tokens + turn.output_tokens <= limit

    def _prompt(self, turn: _Scaled) -> list[int]:
        starts = mix(turn.blocks + np.uint64(self._replay.seed % (1 << 64)))
        tokens = mix(starts[:, None] + np.arange(turn.block_tokens, dtype=np.uint64))
        return (tokens.ravel()[: turn.input_tokens] % np.uint64(self._model.vocab_size)).tolist()
