"""Gives constrained requests their masks without holding up the others.

A mask follows from the token before it, and may take microseconds or milliseconds with no warning.
So other threads compute them while the model runs, and the sampler waits only a share of a step. A
request whose mask is late has its logits put by, and sits out steps until it can draw from them.
A draft layer has by then been fed a guess at that token, which can cost a later draft but no token.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from torch import Tensor

from disagg.engine.plan import LATE, Draw, Work
from disagg.engine.request import Request, Token

# Of a step's time. On a GPU the wait is hidden behind the model; on a CPU it is added.
HIDDEN_SHARE, ADDED_SHARE = 0.4, 0.04
THREADS = 4


class Late(NamedTuple):
    work: Work
    logits: Tensor


class Masks:
    def __init__(self, hidden: bool) -> None:
        self.step_seconds = 0.0  # of the latest that only decoded
        # Called, on another thread, when a late request can draw.
        self.wake: Callable[[], object] = lambda: None
        self.late: dict[Request, Late] = {}
        self._share = HIDDEN_SHARE if hidden else ADDED_SHARE
        self._threads = ThreadPoolExecutor(THREADS, "masks")
        self._coming: dict[Request, Future[None]] = {}

    def begin(self, request: Request, awaited: Token | None = None) -> None:
        """`awaited` is its last token, if the request has yet to be given that."""
        assert request.grammar_state
        unseen = [*request.tokens[request.prompt_length + request.grammar_state.length :]]
        if awaited:
            unseen.append(awaited.id)
        if unseen:
            self._coming[request] = self._threads.submit(request.grammar_state.advance, unseen)

    def draws(self, plan: Mapping[Request, Work]) -> list[Draw]:
        """The plan's, each with its mask, or else LATE."""
        coming = [future for request, future in self._coming.items() if request in plan]
        wait(coming, self.step_seconds * self._share)
        return [self._masked(request, work.draw) for request, work in plan.items() if work.draw]

    def put_by(self, plan: Mapping[Request, Work], logits: Sequence[Tensor]) -> list[Request]:
        """Those of the plan that were late, with a row of `logits` each."""
        requests = [request for request in plan if request in self._coming]
        for request, row in zip(requests, logits, strict=True):
            self.late[request] = Late(plan[request], row)
            self._coming[request].add_done_callback(lambda _: self.wake())
        return requests

    def take_ready(self) -> dict[Request, Late]:
        """The late requests that now have their masks. Those that have been removed are dropped."""
        ready = {}
        for request, (work, logits) in list(self.late.items()):
            assert work.draw
            if not request.awaited:
                del self.late[request]
                self._coming.pop(request).cancel()
            elif (draw := self._masked(request, work.draw)) is not LATE:
                del self.late[request]
                ready[request] = Late(work._replace(draw=draw), logits)
        return ready

    def _masked(self, request: Request, draw: Draw) -> Draw:
        if not request.grammar_state:
            return draw
        if coming := self._coming.get(request):
            if not coming.done():
                return LATE
            self._coming.pop(request).result()
        return draw._replace(mask=request.grammar_state.mask)
