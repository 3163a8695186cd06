"""The scheduler and the runner, a step at a time."""

import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple

from disagg.distributed.process_group import ProcessGroup
from disagg.engine.plan import Draw, Work
from disagg.engine.request import (
    Admitted,
    Computed,
    Event,
    Failed,
    LayersLaunched,
    Request,
    Route,
    Sampled,
    Token,
)
from disagg.engine.runner.model_runner import MaskedDraws, ModelRunner, Wait
from disagg.engine.sampling.bitmasks import Masks
from disagg.engine.scheduler.scheduler import Scheduler
from disagg.engine.statistics import Statistics

Events = list[tuple[Request, Event]]


class _Flight(NamedTuple):
    plan: dict[Request, Work]
    tokens: Callable[[], list[Token | None]]  # waits for the step
    began: float
    late: Collection[Request] = ()  # whose draws were put by


class Engine:
    """With `overlap`, a step is launched before the last is read, so that a GPU never waits for the
    host. A request that meets a stop token then runs one step too many, whose result is dropped.
    With drafts, a step is read first, and the GPU makes the next drafts meanwhile."""

    def __init__(
        self,
        runner: ModelRunner,
        chunk_size: int,
        max_model_len: int,
        prefix_cache: bool = False,
        group: ProcessGroup | None = None,
    ) -> None:
        cache = runner.cache
        self.runner, self.chunk_size, self.max_model_len = runner, chunk_size, max_model_len
        self.group = group
        self.overlap = cache.device.type == "cuda" and not runner.drafts
        # Takes the events that cannot wait for `step` to yield.
        self.tell: Callable[[Events], object] = lambda events: None
        self._flight: _Flight | None = None
        self.masks = Masks(hidden=cache.device.type == "cuda")
        self.scheduler = scheduler = Scheduler(
            cache.pages, cache.slots, cache.layout.page_size, chunk_size, runner.drafts
        )
        if prefix_cache:
            snapshots = cache.snapshots if cache.layout.slot_bytes else None
            scheduler.cache_prefixes(snapshots, cache.layout.saved_from, bool(runner.model.draft))
        self._meter = Statistics(runner, scheduler)
        self.metrics = self._meter.metrics

    def step(self) -> Iterator[Events]:
        """Yields admissions and results. If it yields nothing, there is nothing to do until the
        scheduler is told something."""
        preemptions, earlier = self.scheduler.preemptions, self._flight
        admitted, plan = self.scheduler.schedule()
        self.metrics.preemptions.inc(self.scheduler.preemptions - preemptions)
        admissions, imports = Events(), Events()
        for r in admitted:
            event = Admitted(tuple(r.pages), r.slot, r.computed, r.route is Route.IMPORT)
            (imports if earlier and event.importing else admissions).append((r, event))
        if self.runner.drafts and any(r.route is Route.IMPORT for r in admitted):
            self.runner.mark()()  # the last drafts too may write to cache that has changed hands
        if admissions:
            yield admissions
        drawn_late = self._draw_late() if self.masks.late else None
        flight = self._launch(plan) if plan else None
        self._flight = flight if self.overlap else None
        if earlier:  # until it ends, it may write to cache that has since changed hands
            yield imports + self._read(earlier)
        elif flight:
            yield [] if self.overlap else self._read(flight)
        if drawn_late:
            for request in drawn_late.plan:
                request.runnable = True
            yield self._receive(drawn_late, drawn_late.tokens())

    def resume(self, request: Request, computed: int, token: int | None) -> None:
        """As the scheduler's, once each rank has pulled its share of the cache."""
        if computed:
            had = request.computed // self.runner.cache.layout.page_size
            self.runner.gather_pages(request.pages[had:], request.slot)
        self.scheduler.resume(request, computed, token)

    def _launch(self, plan: dict[Request, Work]) -> _Flight:
        began, works = time.perf_counter(), list(plan.values())
        ending = [r for r, work in plan.items() if r.route is Route.EXPORT and work.draw]
        # With overlap, told only afterwards: a transfer would starve the launches of the GIL.
        marks: list[tuple[int, Wait]] = []
        note = (lambda *m: marks.append(m)) if self.overlap else partial(self._tell_layers, ending)
        on_layers, masked = note if ending else None, self._begin_masks(plan)
        launched = self.runner.launch(works, on_layers, masked) if self.overlap or masked else None
        for mark in marks:
            self._tell_layers(ending, *mark)
        for request, work in plan.items():
            self.scheduler.advance(request, work)
        if not launched:
            return _Flight(plan, partial(self.runner.run, works, on_layers), began)
        late = self.masks.put_by(plan, launched.late_logits) if masked else []
        for request in late:
            request.runnable = False
        return _Flight(plan, launched.read, began, late)

    def _begin_masks(self, plan: dict[Request, Work]) -> MaskedDraws | None:
        if not (constrained := [r for r, work in plan.items() if r.grammar_state and work.draw]):
            return None
        for request in constrained:
            if not request.awaited:
                self.masks.begin(request)

        def masked() -> list[Draw]:
            """The device has this step's model to run meanwhile, so the wait costs nothing."""
            if (earlier := self._flight) and (waiting := [r for r in constrained if r.awaited]):
                drawers = (request for request, work in earlier.plan.items() if work.draw)
                tokens = dict(zip(drawers, earlier.tokens(), strict=True))
                for request in waiting:
                    self.masks.begin(request, tokens[request])
            return self.masks.draws(plan)

        return masked

    def _draw_late(self) -> _Flight | None:
        if not (ready := self.masks.take_ready()):
            return None
        works, logits = zip(*ready.values(), strict=True)
        launched = self.runner.draw_late(works, logits)
        return _Flight(dict(zip(ready, works, strict=True)), launched.read, time.perf_counter())

    def _tell_layers(self, requests: list[Request], layers: int, wait: Wait) -> None:
        self.tell([(request, LayersLaunched(layers, wait)) for request in requests])

    def _read(self, flight: _Flight) -> Events:
        tokens, only_decoded = flight.tokens(), all(w.decoding for w in flight.plan.values())
        seconds = self._meter.end_step(flight.began, only_decoded)
        if only_decoded:
            self.masks.step_seconds = seconds
        return self._receive(flight, tokens)

    def _receive(self, flight: _Flight, drawn: list[Token | None]) -> Events:
        tokens, events = iter(drawn), Events()
        for request, work in flight.plan.items():
            exported = request.route is Route.EXPORT
            if not work.draw:
                if exported:
                    events.append((request, Computed(work.cached + len(work.tokens))))
                continue
            token, finish = next(tokens), None
            if not request.awaited or request in flight.late:  # removed, or yet to draw
                continue
            self.scheduler.receive(request, token.id if token else None)
            if (grammar_state := request.grammar_state) and grammar_state.failed_by(
                work.draw.number
            ):
                token = None
                events.append((request, Failed(grammar_state.failure)))
            elif token:
                finish = self._report(request, token, events)
                if work.drafts:
                    self.metrics.acceptance.observe(1 + len(token.more))
            else:
                events.append((request, Failed("the model produced non-finite logits")))
            if (finish or not token) and not exported:
                self.scheduler.remove(request)
        return events

    def _report(self, request: Request, token: Token, events: Events) -> str | None:
        """A token that has been received, and those after it. Returns why the request ends."""
        finish = request.finish_after(token.id, request.output_length)
        events.append((request, Sampled(token._replace(more=()) if token.more else token, finish)))
        for later in token.more:
            if not finish:
                self.scheduler.accept_draft(request)
                self.scheduler.receive(request, later.id)
                finish = request.finish_after(later.id, request.output_length)
                events.append((request, Sampled(later, finish)))
        return finish
