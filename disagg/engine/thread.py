"""Runs an engine on its own thread, for callers on an event loop.

Only that thread changes the scheduler. Commands reach it between steps, so a request's cache is
never freed under a step that uses it.
"""

import asyncio
import queue
import time
from collections.abc import Callable
from threading import Thread

import torch

from disagg.engine.engine import Engine, Events
from disagg.engine.request import Event, Request, Sampled

# A message for each token would swamp the event loops here and in the gateway. So under load a
# request's tokens are held, for this long for each open request, and go out together.
HOLD_SECONDS_A_REQUEST, MOST_HOLD_SECONDS = 0.0004, 0.05


class StepThread:
    """Runs a rank's step loop on a daemon thread. `ended` gives the error that ended it, if any."""

    def __init__(self, steps: Callable[[], None], cpu_threads: int | None) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[Exception | None] = self._loop.create_future()
        self._thread = Thread(None, self._run, "engine", (steps, cpu_threads), daemon=True)
        self._thread.start()

    def _run(self, steps: Callable[[], None], cpu_threads: int | None) -> None:
        failure = None
        try:
            if cpu_threads:
                torch.set_num_threads(cpu_threads)
            steps()
        except Exception as error:
            failure = error
        self._loop.call_soon_threadsafe(self._end, failure)

    def _end(self, failure: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(failure)


class EngineThread(StepThread):
    def __init__(self, engine: Engine, cpu_threads: int | None = None) -> None:
        self.engine = engine
        self._commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        engine.on_wake(lambda: self._commands.put(lambda: None))
        self._inboxes: dict[Request, asyncio.Queue[Event]] = {}
        self._held: dict[Request, list[Event]] = {}  # has those that have had a token
        self._release: asyncio.TimerHandle | None = None
        self._released_at = 0.0
        self._step_began: float | None = None
        super().__init__(self._steps, cpu_threads)

    @property
    def open_requests(self) -> int:
        return len(self._inboxes)

    @property
    def queued_tokens(self) -> int:
        """The tokens waiting for prefill, including those that arrived during this step."""
        unfinished = (r for r in self._inboxes if r.output_length < r.max_tokens)
        return sum(max(0, len(r.tokens) - 1 - r.computed) for r in unfinished)

    @property
    def step_seconds(self) -> float:
        """How long the step that is running has taken."""
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def add(self, request: Request) -> asyncio.Queue[Event]:
        """Queues a request, and returns the queue of its events. The caller must `remove` it."""
        self._inboxes[request] = asyncio.Queue()
        self._commands.put(lambda: self.engine.scheduler.add(request))
        return self._inboxes[request]

    def resume(self, request: Request, computed: int, token: int | None) -> None:
        self._commands.put(lambda: self.engine.scheduler.resume(request, computed, token))

    def call(self, command: Callable[[], object]) -> None:
        """Runs `command` on the engine's thread, between steps."""
        self._commands.put(command)

    def remove(self, request: Request) -> None:
        del self._inboxes[request]
        self._held.pop(request, None)
        self._commands.put(lambda: self.engine.scheduler.remove(request))

    def abandon(self, error: Exception) -> None:
        """Stops the engine without waiting for the running step, which may never end."""
        self._end(error)
        self._commands.put(None)

    async def stop(self) -> None:
        self._commands.put(None)
        await self.ended

    def _steps(self) -> None:
        idle = True
        while self._run_commands(wait=idle):
            idle, self._step_began = True, time.monotonic()
            for events in self.engine.step():
                idle = False
                if events:
                    self._loop.call_soon_threadsafe(self._deliver, events)
            self._step_began = None
        if self.engine.driver and not self.ended.done():
            self.engine.driver.stop()

    def _run_commands(self, wait: bool) -> bool:
        """Carry out the waiting commands; False means stop."""
        while wait or not self._commands.empty():
            if (command := self._commands.get()) is None:
                return False
            command()
            wait = False
        return True

    def _deliver(self, events: Events) -> None:
        """Passes events to their requests. First and last tokens are never held."""
        for request, event in events:
            if (inbox := self._inboxes.get(request)) is None:
                continue
            if isinstance(event, Sampled) and request not in self._held:
                self._held[request] = []
                inbox.put_nowait(event)
            elif isinstance(event, Sampled) and not event.finish:
                self._held[request].append(event)
            else:
                self._release_one(request)
                inbox.put_nowait(event)
        hold = min(len(self._inboxes) * HOLD_SECONDS_A_REQUEST, MOST_HOLD_SECONDS)
        if (left := self._released_at + hold - time.monotonic()) <= 0:
            self._release_all()
        elif self._release is None:
            self._release = self._loop.call_later(left, self._release_all)

    def _release_all(self) -> None:
        if self._release:
            self._release.cancel()
        self._release, self._released_at = None, time.monotonic()
        for request in self._held:
            self._release_one(request)

    def _release_one(self, request: Request) -> None:
        if held := self._held.get(request):
            for event in held:
                self._inboxes[request].put_nowait(event)
            held.clear()
