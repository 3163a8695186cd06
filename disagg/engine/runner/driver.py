"""The driver rank (rank 0) broadcasts each step to the worker ranks, which run it too."""

from collections.abc import Sequence

import numpy as np

from disagg.distributed.process_group import ProcessGroup
from disagg.engine.plan import UNREAD, Scoring, StepPlan, Work
from disagg.engine.request import PromptLogprobArrays
from disagg.engine.runner.model_runner import Forward, ModelRunner
from disagg.kv_cache.pools import CachePools
from disagg.models.model import Model

_STOP, _STEP, _GATHER_PAGES = range(3)


class DriverRunner(ModelRunner):
    def __init__(self, model: Model, cache: CachePools, drafts: int, group: ProcessGroup) -> None:
        super().__init__(model, cache, drafts)
        self._group = group

    def forward(self, plan: StepPlan, mark_layers: bool = False) -> Forward:
        self._broadcast([_STEP], *(part for work in plan for part in _encode(work)))
        return super().forward(plan, mark_layers)

    def gather_pages(self, pages: Sequence[int], slot: int) -> None:
        self._broadcast([_GATHER_PAGES, slot], pages)
        super().gather_pages(pages, slot)

    def stop(self) -> None:
        self._broadcast([_STOP])

    def _broadcast(self, *parts: Sequence[int]) -> None:
        self._group.send(np.concatenate([np.asarray(part, np.int32) for part in parts]))


def run_worker_rank(runner: ModelRunner, group: ProcessGroup) -> None:
    """Runs the driver's commands until it stops."""
    while (message := group.receive())[0] != _STOP:
        if message[0] == _STEP:
            runner.launch(_decode(message[1:]))
        else:
            runner.gather_pages(message[2:].tolist(), int(message[1]))


def _encode(work: Work) -> tuple[Sequence[int], ...]:
    sizes = len(work.tokens), len(work.pages)
    flags = work.decoding, work.draw is not None
    snapshots = (-1 if number is None else number for number in (work.restore, work.save))
    scored = len(work.scoring.following) if work.scoring else 0
    ahead = work.following, work.drafts, work.first_decoding
    return (
        [*sizes, work.cached, work.slot, *flags, work.save_offset, scored, *ahead, *snapshots],
        work.tokens,
        work.pages,
    )


def _decode(numbers: np.ndarray) -> StepPlan:
    plan = []
    while len(numbers):
        head = numbers[:13].tolist()
        tokens, pages, cached, slot, decoding, draws, offset, scored, *rest = head
        following, drafts, first, *snapshots = rest
        _, tokens, pages, numbers = np.split(numbers, np.cumsum([len(head), tokens, pages]))
        restore, save = (None if number < 0 else number for number in snapshots)
        draw = UNREAD if draws else None  # only rank 0 samples
        place = tokens.tolist(), cached, pages.tolist(), slot
        scoring = Scoring([0] * scored, PromptLogprobArrays.blank(scored, 0)) if scored else None
        ahead = following, drafts, bool(first)
        plan.append(Work(*place, bool(decoding), draw, restore, save, offset, scoring, *ahead))
    return plan
