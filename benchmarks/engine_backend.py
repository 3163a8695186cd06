"""A benchmark backend that steps one engine on the event loop, with no gateway or worker."""

import asyncio
import time
from array import array
from unittest import mock

from disagg.bench.backends import Model, Reply
from disagg.common.errors import DisaggError
from disagg.engine.engine import Engine
from disagg.engine.request import Failed, Request, Sampled, SamplingParams
from disagg.engine.scheduler.tiers import TierSizes


class EngineBackend:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._stepping: asyncio.Task[None] | None = None
        self._open: dict[Request, tuple[Reply, asyncio.Future[Reply]]] = {}

    async def model(self) -> Model:
        return Model("engine", self._engine.runner.model.vocab_size, self._engine.max_model_len)

    async def complete(
        self, prompt: list[int], max_tokens: int, temperature: float, seed: int
    ) -> Reply:
        sampling = SamplingParams(temperature, seed=seed)
        request = Request(array("I", prompt), len(prompt), max_tokens, sampling)
        self._open[request] = Reply(), (ended := asyncio.get_running_loop().create_future())
        self._engine.scheduler.add(request)
        if not self._stepping or self._stepping.done():
            self._stepping = asyncio.create_task(self._step())
        return await ended

    async def _step(self) -> None:
        try:
            while self._open:
                for events in self._engine.step():
                    for request, event in events:
                        if isinstance(event, Sampled | Failed):
                            self._record(request, event)
                await asyncio.sleep(0)
        except Exception as error:  # or the requests would wait for ever
            for _, ended in self._open.values():
                ended.set_exception(error)

    def _record(self, request: Request, event: Sampled | Failed) -> None:
        if isinstance(event, Failed):
            return self._open.pop(request)[1].set_exception(DisaggError(event.reason))
        reply, ended = self._open[request]
        reply.arrivals.append(time.perf_counter())
        if event.finish:
            reply.cached_tokens = request.cached
            del self._open[request]
            ended.set_result(reply)


def with_less_cache(whole: Engine, tokens: int, snapshots: int, host_tier: bool) -> Engine:
    """An empty engine on part of another's cache, so that the model is loaded only once. Only one
    of them may run at a time, and it must have settled before the next does."""
    assert whole.scheduler.prefixes
    tiers, cache = whole.scheduler.prefixes.tiers, whole.runner.cache
    sizes = TierSizes(tiers.unit_bytes, [pool.capacity * host_tier for pool in tiers.host])
    pages, snapshots = tokens // cache.layout.page_size, min(snapshots, cache.snapshots)
    with mock.patch.multiple(cache, pages=min(pages, cache.pages), snapshots=snapshots):
        return Engine(whole.runner, whole.chunk_size, whole.max_model_len, True, None, sizes)
