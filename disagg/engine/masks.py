"""Gives constrained requests their masks without holding up the others.

A mask follows from the token before it. Cheap ones are computed within the step, up to a share of
its time. A request whose mask does not fit is held out of steps while another thread computes it.
"""

from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from disagg.engine.constraint import Constraint
from disagg.engine.plan import Work
from disagg.engine.request import Request, Token

# Of a step's time. With overlap it is hidden behind the model; without, it is added.
HIDDEN_SHARE, ADDED_SHARE = 0.4, 0.04
THREADS = 4


class Masks:
    def __init__(self) -> None:
        self.requests: dict[Request, Constraint] = {}  # those that have been admitted
        self.step_seconds = 0.0  # of the latest that only decoded
        # Called, on another thread, when a held request can go on.
        self.wake: Callable[[], object] = lambda: None
        self._threads = ThreadPoolExecutor(THREADS, "masks")
        self._aside: dict[Request, Future[None]] = {}

    def ration(self, admitted: Container[Request], overlap: bool) -> None:
        """Decide which requests sit out the next step."""
        left = self.step_seconds * (HIDDEN_SHARE if overlap else ADDED_SHARE)
        for request, constraint in sorted(self.requests.items(), key=lambda item: item[1].seconds):
            if aside := self._aside.get(request):
                if not aside.done():
                    continue
                self._aside.pop(request).result()
            if request not in admitted:
                del self.requests[request]
                continue
            unseen = _unseen(request, constraint)
            cost = constraint.seconds if request.runnable and (unseen or request.awaited) else 0.0
            request.held = cost > left and not constraint.failure
            if not request.held:
                left -= cost
            elif not request.awaited:
                self._aside[request] = aside = self._threads.submit(constraint.advance, unseen)
                aside.add_done_callback(lambda _: self.wake())

    def apply(self, request: Request, work: Work, awaited: Token | None = None) -> Work:
        """`awaited` is its last token, if the request has yet to be given that."""
        if not (work.draw and (constraint := request.constraint)):
            return work
        if unseen := [*_unseen(request, constraint), *([awaited.id] if awaited else ())]:
            constraint.advance(unseen)
        return work._replace(draw=work.draw._replace(mask=constraint.mask))


def _unseen(request: Request, constraint: Constraint) -> Sequence[int]:
    return request.tokens[request.prompt_length + constraint.length :]
