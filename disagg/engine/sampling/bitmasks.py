"""Builds the grammar bitmasks of structured output, while the device computes the logits.

A bitmask follows from the token before it, and may take microseconds or milliseconds. So threads
build them, and the sampler waits only a share of a step. If one is late, that request's sampling is
deferred: its logits are kept, and it sits out steps until its bitmask is ready. There, and in any
CUDA graph, an MTP layer is fed a guess at that token, which can cost a later draft token but never
changes output.
"""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from disagg.engine.plan import DEFERRED, Draw, Work
from disagg.engine.request import Request

# The sampler's longest wait, as a share of a step. A GPU runs the model meanwhile; a CPU does not.
WAIT_SHARE = {"cuda": 0.4, "cpu": 0.04}
# Beside plain requests it is less, down to a CPU's, if the host would otherwise have under this
# share of a step to spare when it launches the next.
SPARE_SHARE = 0.15
THREADS = 4


class Deferred(NamedTuple):
    """A request's work whose token has yet to be sampled from these logits."""

    work: Work
    logits: Tensor


class Bitmasks:
    """Every step passes through it. It does nothing for a request without a grammar."""

    def __init__(self, device: torch.device) -> None:
        self.step_seconds = 0.0  # of the latest decode-only step
        self.idle_seconds = 0.0  # waiting for bitmasks or the device, since the last step's draws
        # Called, on another thread, when a deferred request can be sampled.
        self.wake: Callable[[], object] = lambda: None
        self.deferred: dict[Request, Deferred] = {}
        self._share = WAIT_SHARE[device.type]
        self._threads = ThreadPoolExecutor(THREADS, "bitmasks")

    def start(self, request: Request) -> None:
        """Begins the bitmask that follows the request's tokens, unless that has been done."""
        state = request.grammar_state
        assert state
        if not state.advancing and (new := request.tokens[request.prompt_length + state.length :]):
            state.advancing = self._threads.submit(state.advance, new)

    def draws(self, plan: Mapping[Request, Work]) -> list[Draw]:
        """The plan's draws, each with its bitmask, or else DEFERRED."""
        idle, self.idle_seconds = self.idle_seconds, 0
        if not (structured := [r for r in plan if r.grammar_state and r.pending]):
            return [work.draw for work in plan.values() if work.draw]
        for request in structured:
            self.start(request)
        futures = (r.grammar_state.advancing for r in structured if r.grammar_state)
        began, beside_plain = time.perf_counter(), not all(r.grammar_state for r in plan)
        wait(filter(None, futures), self._longest_wait(idle if beside_plain else inf))
        self.idle_seconds = time.perf_counter() - began
        return [_with_bitmask(request, work.draw) for request, work in plan.items() if work.draw]

    def defer(self, plan: Mapping[Request, Work], logits: Mapping[int, Tensor]) -> list[Request]:
        """Keeps the logits of the DEFERRED draws, given by slot. Returns their requests."""
        requests = [r for r, work in plan.items() if work.slot in logits] if logits else []
        for request in requests:
            self.deferred[request] = Deferred(plan[request], logits[plan[request].slot])
            assert request.grammar_state and request.grammar_state.advancing
            request.grammar_state.advancing.add_done_callback(lambda _: self.wake())
        return requests

    def take_ready(self) -> dict[Request, Deferred]:
        """The deferred requests whose bitmasks are now ready. Removed ones are dropped."""
        ready = {}
        for request, (work, logits) in list(self.deferred.items()):
            assert work.draw
            if not request.pending:
                del self.deferred[request]
            elif (draw := _with_bitmask(request, work.draw)) is not DEFERRED:
                del self.deferred[request]
                ready[request] = Deferred(work._replace(draw=draw), logits)
        return ready

    def _longest_wait(self, idle: float) -> float:
        step = self.step_seconds
        return min(step * self._share, max(step * WAIT_SHARE["cpu"], idle - step * SPARE_SHARE))


def _with_bitmask(request: Request, draw: Draw) -> Draw:
    if not (state := request.grammar_state):
        return draw
    if state.advancing:
        if not state.advancing.done():
            return DEFERRED
        state.advancing.result()
        state.advancing = None
    return draw._replace(mask=state.mask)
