"""The engine's step: schedule, launch, collect. It is the same sequence on a CPU and on a GPU."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from disagg.distributed.process_group import ProcessGroup
from disagg.engine.plan import Padding, Work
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
from disagg.engine.runner.driver import Driver
from disagg.engine.runner.model_runner import Forward, ModelRunner, StepOutput
from disagg.engine.runner.moves_in_flight import MovesInFlight
from disagg.engine.sampling.bitmasks import Bitmasks
from disagg.engine.scheduler.forecast import OutputForecast
from disagg.engine.scheduler.scheduler import Scheduler
from disagg.engine.scheduler.tiers import NO_TIERS, TierSizes
from disagg.engine.speculative.drafting import Drafting
from disagg.engine.statistics import Statistics
from disagg.kv_cache.mover import Mover
from disagg.kv_cache.moves import Move

Events = list[tuple[Request, Event]]
Plan = dict[Request, Work]

_REPORT_SECONDS = 0.05


class _InFlight(NamedTuple):
    """A step that has been launched and not yet collected."""

    plan: Plan
    output: StepOutput
    launched_at: float | None  # None for deferred sampling, which runs no model
    deferred: Collection[Request] = ()  # their bitmasks were late, so they have no token here
    drafts: int = 0  # of each decode


class Engine:
    """Runs a scheduler and a model runner, one step at a time.

    With `overlap`, a step is scheduled and launched before the last is collected, so a GPU never
    waits for the host. A request that meets a stop token then runs one step too many, whose result
    is dropped. A step with draft tokens is collected before the next is scheduled, as the scheduler
    must know how many were accepted; the GPU proposes the next ones meanwhile.
    """

    def __init__(
        self,
        runner: ModelRunner,
        chunk_size: int,
        max_model_len: int,
        prefix_cache: bool = False,
        group: ProcessGroup | None = None,
        tiers: TierSizes = NO_TIERS,
        auto_drafts: bool = False,
    ) -> None:
        cache = runner.cache
        self.runner, self.chunk_size, self.max_model_len = runner, chunk_size, max_model_len
        self.group, self.overlap = group, True
        self._drafting = Drafting(runner.drafts, auto=auto_drafts, mtp=runner.model.has_draft)
        self.driver = Driver(group) if group and group.is_driver else None
        self.bitmasks = Bitmasks(cache.device)
        self.scheduler = scheduler = Scheduler(
            cache.pages, cache.slots, cache.layout.page_size, chunk_size, runner.drafts
        )
        if prefix_cache:
            whole = cache.layout.whole
            snapshots = cache.snapshots if whole.slot_bytes else None
            scheduler.cache_prefixes(snapshots, whole.saved_from, runner.model.has_draft, tiers)
            runner.mover = runner.mover or Mover(cache, tiers.host_units)
        scheduler.forecast = OutputForecast(recomputes=not any(tiers.host_units))
        self._moves = MovesInFlight(runner, group.links if group and self.driver else [])
        self._statistics = Statistics(runner, scheduler)
        self.metrics = self._statistics.metrics
        # Steps not yet launched on this rank, each with the moves that follow it.
        self._announced: deque[tuple[Plan, Padding, list[Move]]] = deque()
        self._in_flight: deque[_InFlight] = deque()  # oldest first
        self._imports = Events()  # admissions to report once `_steps_before_imports` are collected
        self._steps_before_imports, self._report_at = 0, 0.0

    def step(self) -> Iterator[Events]:
        """Runs one step, and yields events as they become known. If it yields nothing, the engine
        is idle until a request is added, resumed or removed, or it is woken."""
        for outcome in self._moves.ended():
            self.scheduler.finish_move(outcome)
        plan, drafts, admissions = self._schedule()
        self._start_moves()
        self._report_prefixes(idle=not plan)
        if plan or admissions:
            yield admissions
        self._sample_deferred()
        yield from self._collect(wait=False)  # what has finished need not wait for a launch
        busy = self._announce(plan, drafts)
        while len(self._announced) > self._steps_ahead(plan):
            launched, padding, moves = self._announced.popleft()
            began, forward = time.perf_counter(), self._forward(launched, padding)
            yield from self._collect(wait=True)  # the last step's tokens, which bitmasks follow
            events = self._sample(launched, forward, began)
            self._moves.launch(moves)
            yield events
        if not (busy and self.overlap) or busy.drafts:
            yield from self._collect(wait=True)
        if not busy and self.moving and not self._moves.wake:
            self._moves.wait()  # nobody would wake this engine, so it is not idle
            yield []

    @property
    def moving(self) -> bool:
        """Whether the prefix cache has copies to finish, which need further calls of `step`."""
        return bool(self.scheduler.prefixes and self.scheduler.prefixes.tiers.moving)

    def settle(self) -> None:
        """Steps an engine that has no requests until its prefix cache has ended its copies."""
        while self.moving:
            list(self.step())

    def close(self) -> None:
        """Ends the copies in flight, and frees the disk tier's folder for another engine."""
        if self.runner.mover:
            self.runner.mover.close()

    def on_wake(self, wake: Callable[[], object]) -> None:
        """`wake` is called, from another thread, when an idle engine should step again."""
        self.bitmasks.wake = self._moves.wake = wake
        if self.driver and self.driver.lockstep:
            self.driver.lockstep.wake = wake

    def _schedule(self) -> tuple[Plan, int, Events]:
        (admitted, plan), admissions = self.scheduler.schedule(), Events()
        for r in admitted:
            event = Admitted(tuple(r.pages), r.slot, r.cached, r.route is Route.IMPORT)
            (self._imports if event.importing else admissions).append((r, event))
        if self._imports:
            # An earlier step may still write to pages that were freed since, and are now theirs.
            self._steps_before_imports = len(self._announced) + len(self._in_flight)
            self._before_imports = self.runner.mark()
        drafts = self._drafting.add_drafts(plan) if self.runner.drafts else 0
        for request, work in plan.items():
            self.scheduler.advance(request, work)
        return plan, drafts, admissions

    def _start_moves(self) -> None:
        """Starts the prefix cache's new copies. On each rank they follow the announced steps."""
        if not (prefixes := self.scheduler.prefixes):
            return
        if moves := prefixes.tiers.take_moves():
            self._moves.announce(moves)
            if self._announced:
                self._announced[-1][2].extend(moves)
            else:
                self._moves.launch(moves)

    def _report_prefixes(self, idle: bool) -> None:
        """Reports the prefix cache's changes. Under load that waits, so few steps pay for it."""
        if self.scheduler.prefixes and ((now := time.monotonic()) > self._report_at or idle):
            self._report_at = now + _REPORT_SECONDS
            self.scheduler.prefixes.catalog.update()

    def _announce(self, plan: Plan, drafts: int) -> Padding | None:
        """Starts the step on the other ranks. An empty plan is a step too, while another
        data-parallel group has work. Returns its padding, if there is a step."""
        padding = Padding(0, 0, drafts) if plan else None
        if self.driver:
            padding = self.driver.announce(list(plan.values()), drafts)
        if padding:
            self._announced.append((plan, padding, []))
        return padding

    def _steps_ahead(self, plan: Plan) -> int:
        """How many announced steps this rank may leave to the earlier pipeline stages for now. It
        may if the next step cannot depend on them: if they sample for no request that goes on."""
        if not (self.driver and self.driver.steps_ahead and plan) or self._imports:
            return 0
        samples = any(work.draw and r.route is not Route.EXPORT for r, work in plan.items())
        return 0 if samples else self.driver.steps_ahead

    def _forward(self, plan: Plan, padding: Padding) -> Forward:
        works, exports = list(plan.values()), bool(_last_chunks(plan))
        return self.runner.forward(works, padding=padding, mark_layers=exports)

    def _sample(self, plan: Plan, forward: Forward, began: float) -> Events:
        """Launches the sampler. Only then is a KV transfer told of the layers that were launched,
        since it would take the GIL from the launches."""
        output = self.runner.sample(forward, self.bitmasks.draws(plan))
        deferred = self.bitmasks.defer(plan, output.deferred_logits)
        for request in deferred:
            request.runnable = False
        self._in_flight.append(_InFlight(plan, output, began, deferred, forward.inputs.depth))
        return [
            (request, LayersLaunched(layers, marker.synchronize))
            for layers, marker in forward.layer_markers
            for request in _last_chunks(plan)
        ]

    def _sample_deferred(self) -> None:
        if ready := self.bitmasks.take_ready():
            works, logits = zip(*ready.values(), strict=True)
            output = self.runner.sample_deferred(works, logits)
            self._in_flight.append(_InFlight(dict(zip(ready, works, strict=True)), output, None))
            self._steps_before_imports += 1

    def _collect(self, wait: bool) -> Iterator[Events]:
        """Reads the in-flight steps that have finished or, with `wait`, all of them."""
        while self._in_flight and (wait or self._in_flight[0].output.finished()):
            step, began = self._in_flight.popleft(), time.perf_counter()
            tokens = step.output.read()
            self.bitmasks.idle_seconds += time.perf_counter() - began
            self._steps_before_imports -= 1
            if step.plan and step.launched_at is not None:
                only_decoded = all(work.decoding for work in step.plan.values())
                seconds = self._statistics.end_step(step.launched_at, only_decoded)
                if only_decoded:
                    self.bitmasks.step_seconds = seconds
                    if self._drafting.length:
                        self._drafting.length.record_step(len(step.plan), step.drafts, seconds)
                elif prefixes := self.scheduler.prefixes:
                    chunks = (len(w.tokens) for w in step.plan.values() if not w.decoding)
                    prefixes.tiers.speeds.record_prefill(sum(chunks), seconds)
            yield self._process(step, tokens)
        if self._imports and self._steps_before_imports <= 0:
            self._before_imports.synchronize()
            imports, self._imports = self._imports, []
            yield imports

    def _process(self, step: _InFlight, sampled: list[Token | None]) -> Events:
        tokens, events, export = iter(sampled), Events(), Route.EXPORT
        for request, work in step.plan.items():
            exported = request.route is export
            if not work.draw:
                if exported:
                    events.append((request, Computed(work.cached + len(work.tokens))))
                continue
            token = next(tokens)
            if not request.pending or request in step.deferred:  # removed, or not yet sampled
                continue
            if step.launched_at is None:
                request.runnable = True
            ended = self._accept(request, work, token, events)
            if exported:
                continue  # its KV cache is held until the transfer ends
            if ended:
                self.scheduler.remove(request)
            elif request.grammar_state:
                self.bitmasks.start(request)
        return events

    def _accept(self, request: Request, work: Work, token: Token | None, events: Events) -> bool:
        """Appends a sampled token, and any accepted after it. Returns whether the request ends."""
        self.scheduler.receive(request, token.id if token else None)
        failure = request.grammar_state and request.grammar_state.failure
        if failure or not token:
            events.append((request, Failed(failure or "the model produced non-finite logits")))
            return True
        if work.drafts:
            self.metrics.acceptance.observe(1 + len(token.more))
            if self._drafting.length:
                self._drafting.length.record_acceptance(work.drafts, len(token.more))
        finish = request.finish_after(token.id, request.output_length)
        events.append((request, Sampled(token._replace(more=()) if token.more else token, finish)))
        for later in token.more:
            if not finish:
                self.scheduler.accept_draft(request)
                self.scheduler.receive(request, later.id)
                finish = request.finish_after(later.id, request.output_length)
                events.append((request, Sampled(later, finish)))
        return bool(finish)


def _last_chunks(plan: Plan) -> list[Request]:
    """The exported requests whose prefill ends in this step."""
    return [r for r, w in plan.items() if not w.decoding and r.route is Route.EXPORT and w.draw]
