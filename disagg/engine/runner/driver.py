"""Rank 0's runner tells the other ranks all that it is told, as integers, and they follow."""

from collections.abc import Sequence

import numpy as np

from disagg.distributed.process_group import Group
from disagg.engine.plan import UNREAD, Scoring, StepPlan, Work
from disagg.engine.request import PromptScores
from disagg.engine.runner.model_runner import Launched, MaskedDraws, OnLayers, Runner
from disagg.kv_cache.pools import CachePools
from disagg.models.model import Model

_STOP, _STEP, _SPREAD = range(3)


class Leader(Runner):
    def __init__(self, model: Model, cache: CachePools, drafts: int, group: Group) -> None:
        super().__init__(model, cache, drafts)
        self._group = group

    def launch(
        self, plan: StepPlan, on_layers: OnLayers | None = None, masked: MaskedDraws | None = None
    ) -> Launched:
        self._tell([_STEP], *(part for work in plan for part in _encode(work)))
        return super().launch(plan, on_layers, masked)

    def spread(self, pages: Sequence[int], slot: int) -> None:
        self._tell([_SPREAD, slot], pages)
        super().spread(pages, slot)

    def stop(self) -> None:
        self._tell([_STOP])

    def _tell(self, *parts: Sequence[int]) -> None:
        self._group.tell(np.concatenate([np.asarray(part, np.int32) for part in parts]))


def follow(runner: Runner, group: Group) -> None:
    """Returns when the leader stops."""
    while (message := group.hear())[0] != _STOP:
        if message[0] == _STEP:
            runner.launch(_decode(message[1:]))
        else:
            runner.spread(message[2:].tolist(), int(message[1]))


def _encode(work: Work) -> tuple[Sequence[int], ...]:
    sizes = len(work.tokens), len(work.pages)
    flags = work.decoding, work.draw is not None
    checkpoints = (-1 if number is None else number for number in (work.restore, work.save))
    scored = len(work.scoring.following) if work.scoring else 0
    ahead = work.following, work.drafts, work.first_decoding
    return (
        [*sizes, work.cached, work.slot, *flags, work.save_offset, scored, *ahead, *checkpoints],
        work.tokens,
        work.pages,
    )


def _decode(numbers: np.ndarray) -> StepPlan:
    plan = []
    while len(numbers):
        head = numbers[:13].tolist()
        tokens, pages, cached, slot, decoding, draws, offset, scored, *rest = head
        following, drafts, first, *checkpoints = rest
        _, tokens, pages, numbers = np.split(numbers, np.cumsum([len(head), tokens, pages]))
        restore, save = (None if number < 0 else number for number in checkpoints)
        draw = UNREAD if draws else None  # only rank 0 samples
        place = tokens.tolist(), cached, pages.tolist(), slot
        scoring = Scoring([0] * scored, PromptScores.blank(scored, 0)) if scored else None
        ahead = following, drafts, bool(first)
        plan.append(Work(*place, bool(decoding), draw, restore, save, offset, scoring, *ahead))
    return plan
