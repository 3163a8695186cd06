"""A group's driver rank announces each step to its worker ranks, which run it too.

A step travels as integers, with only the pages that each request has gained since its last step.
"""

import queue
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import compress, repeat
from multiprocessing.connection import Connection
from operator import attrgetter, is_not, ne

from disagg.distributed.process_group import ProcessGroup
from disagg.engine.plan import NO_PADDING, UNREAD, Decodes, Padding, Scoring, StepPlan, Work
from disagg.engine.request import PromptLogprobArrays
from disagg.engine.runner.model_runner import ModelRunner
from disagg.engine.runner.moves_in_flight import MOVE, reporter
from disagg.kv_cache.moves import Move

_FIELDS = 15  # of a work's details, before its tokens and its new pages


class Driver:
    """The driver rank's side."""

    def __init__(self, group: ProcessGroup) -> None:
        self.lockstep, self._links = group.lockstep, group.links
        # Data-parallel groups must launch the same step at once, so none may run ahead.
        self.steps_ahead = 0 if self.lockstep else group.layout.pipeline - 1
        self._encoder = PlanEncoder()

    def announce(self, plan: StepPlan, drafts: int = 0) -> Padding | None:
        """Starts a step on the other ranks. Returns its padding, or None if there is no step."""
        padding = Padding(0, 0, drafts) if plan else None
        if self.lockstep:
            decodes = sum(work.decoding for work in plan)
            prompt_tokens = sum(len(work.tokens) for work in plan[decodes:])
            if counts := self.lockstep.exchange(decodes, prompt_tokens, drafts):
                padding = _padding(counts, decodes, prompt_tokens)
            else:
                return None
        if padding and self._links:
            self._send(self._encoder.encode(plan, padding))
        return padding

    def stop(self) -> None:
        if self.lockstep:
            self.lockstep.stop()
        self._send(b"")

    def _send(self, message: bytes) -> None:
        for link in self._links:
            link.send_bytes(message)


def _padding(counts: list[list[int]], decodes: int, prompt_tokens: int) -> Padding:
    """All groups get equally many decodes and draft tokens, so that they replay the same CUDA graph
    and run the MTP layer alike. A group with no work needs at least one decode."""
    most_decodes, most_tokens, drafts = map(max, zip(*counts, strict=True))
    most_decodes = max(most_decodes, not all(map(any, counts)))
    return Padding(most_decodes - decodes, most_tokens - prompt_tokens, drafts)


class PlanEncoder:
    """A message has the padding, the number of decodes and their four columns. Then come the
    details of each prefill chunk, and of each decode that has a new page or a snapshot."""

    def __init__(self) -> None:
        self._lists: dict[int, Sequence[int]] = {}  # of pages, by slot
        self._counts: dict[int, int] = {}  # that were sent

    def encode(self, plan: StepPlan, padding: Padding) -> bytes:
        decodes = Decodes.of(plan)
        count, slots, lists = len(decodes.slots), decodes.slots, decodes.pages
        numbers = [*padding, count, *decodes.tokens, *decodes.cached, *slots, *decodes.drafts]
        changes = zip(
            map(is_not, lists, map(self._lists.get, slots)),
            map(ne, map(len, lists), map(self._counts.get, slots)),
            map(is_not, decodes.saves, repeat(None)),
            map(attrgetter("first_decoding"), plan),
            strict=False,
        )
        for place in (*compress(range(count), map(any, changes)), *range(count, len(plan))):
            w = plan[place]
            known = self._counts[w.slot] if w.pages is self._lists.get(w.slot) else 0
            self._lists[w.slot], self._counts[w.slot] = w.pages, len(w.pages)
            restore = -1 if w.restore is None else w.restore
            numbers += (
                place, len(w.tokens), known, len(w.pages) - known, w.cached, w.slot, w.decoding,
                w.draw is not None, restore, -1 if w.save is None else w.save, w.save_offset,
                len(w.scoring.following) if w.scoring else 0, w.following, w.drafts,
                w.first_decoding, *w.tokens, *w.pages[known:],
            )  # fmt: skip
        return array("i", numbers).tobytes()


class PlanDecoder:
    def __init__(self) -> None:
        self._pages: dict[int, array[int]] = {}  # by slot

    def decode(self, message: bytes) -> tuple[StepPlan, Padding]:
        numbers = array("i", message).tolist()
        *padding, count = numbers[: (at := len(NO_PADDING) + 1)]
        tokens, before, slots, most = (numbers[at + n * count :][:count] for n in range(4))
        # Work's fields from `decoding` to `following`, which are the same in every plain decode.
        same = map(repeat, (True, UNREAD, None, None, 0, None, 0))
        columns = zip(tokens), before, map(self._pages.get, slots), slots, *same, most
        works = zip(*columns, repeat(False), repeat(()), strict=False)
        plan: list[Work] = list(map(tuple.__new__, repeat(Work), works))
        at += 4 * count
        while at < len(numbers):
            (
                place, length, known, new, cached, slot, decoding, draws, restore, save, offset,
                scored, following, drafts, first,
            ) = numbers[at : (at := at + _FIELDS)]  # fmt: skip
            tokens = numbers[at : (at := at + length)]
            pages = self._pages[slot] = self._pages[slot] if known else array("i")
            pages.fromlist(numbers[at : (at := at + new)])
            scoring = (
                Scoring([0] * scored, PromptLogprobArrays.blank(scored, 0)) if scored else None
            )
            plan[place : place + 1] = [
                Work(
                    tokens, cached, pages, slot, decoding == 1, UNREAD if draws else None,
                    None if restore < 0 else restore, None if save < 0 else save, offset, scoring,
                    following, drafts, first == 1,
                )
            ]  # fmt: skip
        return plan, Padding(*padding)


def run_worker_rank(runner: ModelRunner, group: ProcessGroup) -> None:
    """Runs the driver's steps until it stops. Only the driver samples."""
    (link,), decoder = group.links, PlanDecoder()
    report = reporter(link)
    for message in _read_ahead(link) if group.layout.pipeline > 1 else _messages(link):
        if message.startswith(MOVE):
            runner.move(Move.decode(message.removeprefix(MOVE)), report)
        else:
            runner.launch(*decoder.decode(message))


def _messages(link: Connection) -> Iterator[bytes]:
    with suppress(EOFError, OSError):  # a driver is also stopped by killing it
        yield from iter(link.recv_bytes, b"")


def _read_ahead(link: Connection) -> Iterator[bytes]:
    """A pipeline's driver announces steps that it has not launched. It must not block on a rank
    that is waiting for it, so a thread takes every message at once."""
    messages = queue.SimpleQueue[bytes]()

    def read() -> None:
        for message in _messages(link):
            messages.put(message)
        messages.put(b"")

    threading.Thread(target=read, name="steps", daemon=True).start()
    return iter(messages.get, b"")
