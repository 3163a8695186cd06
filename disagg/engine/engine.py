"""The scheduler and the runner, one synchronous step at a time."""

import time
from collections.abc import Iterator

from disagg.engine.plan import Work
from disagg.engine.request import Admitted, Computed, Event, Failed, Request, Route, Sampled
from disagg.engine.runner import Runner
from disagg.engine.scheduler import Scheduler
from disagg.metrics import WorkerMetrics

Events = list[tuple[Request, Event]]


class Engine:
    def __init__(self, runner: Runner, chunk_size: int, max_model_len: int) -> None:
        cache = runner.cache
        self.runner, self.chunk_size, self.max_model_len = runner, chunk_size, max_model_len
        self.scheduler = scheduler = Scheduler(
            cache.pages, cache.slots, cache.layout.page_size, chunk_size
        )
        self.metrics = metrics = WorkerMetrics()
        metrics.waiting.set_function(lambda: len(scheduler.waiting))
        metrics.running.set_function(lambda: len(scheduler.admitted))
        usage = metrics.cache_usage
        usage.labels("pages").set_function(lambda: scheduler.pages.in_use / cache.pages)
        usage.labels("slots").set_function(lambda: scheduler.slots.in_use / cache.slots)

    def step(self) -> Iterator[Events]:
        """Yields the admissions before running the step, then its results. If it yields nothing,
        there is nothing to do until the scheduler is told something."""
        preemptions = self.scheduler.preemptions
        admitted, plan = self.scheduler.schedule()
        self.metrics.preemptions.inc(self.scheduler.preemptions - preemptions)
        if admitted:
            yield [(request, Admitted(tuple(request.pages), request.slot)) for request in admitted]
        if plan:
            phase = "decode" if all(work.decoding for work in plan.values()) else "prefill"
            began = time.perf_counter()
            events = self._run(plan)
            self.metrics.step.labels(phase).observe(time.perf_counter() - began)
            yield events

    def _run(self, plan: dict[Request, Work]) -> Events:
        tokens, events = iter(self.runner.run(list(plan.values()))), Events()
        for request, work in plan.items():
            token = next(tokens) if work.draw else None
            self.scheduler.advance(request, work, token.id if token else None)
            exported, ended = request.route is Route.EXPORT, False
            if token:
                finish = request.finish_after(token.id, request.output_length)
                events.append((request, Sampled(token, finish)))
                ended = finish is not None
            elif work.draw:
                events.append((request, Failed("the model produced non-finite logits")))
                ended = True
            elif exported:
                events.append((request, Computed(request.computed)))
            if ended and not exported:
                self.scheduler.remove(request)
        return events
