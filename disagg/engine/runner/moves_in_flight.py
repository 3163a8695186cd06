"""Runs the prefix cache's moves on every rank of a group, and tells when all have ended one."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from multiprocessing.connection import Connection, wait

from disagg.engine.runner.model_runner import ModelRunner
from disagg.kv_cache.moves import Move, Outcome

MOVE = b"\xff" * 4  # starts a move on a link; a step starts with a count, which is never negative
_WAIT_SECONDS = 0.01


class MovesInFlight:
    """The driver rank's side. `wake`, if set, is called from another thread when a move ends."""

    def __init__(self, runner: ModelRunner, links: Sequence[Connection]) -> None:
        self._runner, self._links = runner, links
        self.wake: Callable[[], object] | None = None
        self._lock, self._any_ended = threading.Lock(), threading.Event()
        self._reports: dict[int, list[Outcome]] = {}
        self._ended = deque[Outcome]()
        if links and runner.mover:
            threading.Thread(target=self._listen, name="moves", daemon=True).start()

    def announce(self, moves: Sequence[Move]) -> None:
        """Starts them on the other ranks, in order with the steps."""
        for move in moves if self._links else ():
            message = MOVE + move.encode()
            for link in self._links:
                link.send_bytes(message)

    def launch(self, moves: Sequence[Move]) -> None:
        for move in moves:
            self._runner.move(move, self._report)

    def ended(self) -> Iterator[Outcome]:
        while self._ended:
            if (outcome := self._ended.popleft()).error:
                raise RuntimeError(f"a copy between the prefix cache's tiers: {outcome.error}")
            yield outcome

    def wait(self) -> None:
        """Waits a short while for a move to end."""
        self._any_ended.wait(_WAIT_SECONDS)
        self._any_ended.clear()

    def _report(self, outcome: Outcome) -> None:
        with self._lock:
            (reports := self._reports.setdefault(outcome.number, [])).append(outcome)
            if len(reports) <= len(self._links):
                return
            self._ended.append(reduce(Outcome.merge, self._reports.pop(outcome.number)))
        self._any_ended.set()
        if self.wake:
            self.wake()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):  # a lost rank is noticed by gRPC
            while True:
                for link in wait(self._links):
                    assert isinstance(link, Connection)
                    self._report(Outcome.decode(link.recv_bytes()))


def reporter(link: Connection) -> Callable[[Outcome], None]:
    """A worker rank's way to tell its driver of an outcome, from any thread."""
    lock = threading.Lock()

    def report(outcome: Outcome) -> None:
        with lock, suppress(OSError):
            link.send_bytes(outcome.encode())

    return report
