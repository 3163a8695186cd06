"""Prompt log-probabilities."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from disagg.engine.plan import StepPlan
from disagg.engine.request import PromptLogprobArrays
from disagg.models.model import Model
from disagg_kernels.batch import upload

# A whole chunk's logits would take gigabytes.
SLAB_ROWS = 256


class Scores(NamedTuple):
    """The prompt log-probabilities of up to SLAB_ROWS tokens, on their way to the host."""

    columns: list[Tensor]
    into: PromptLogprobArrays

    def deliver(self) -> None:
        """Copies them into the request's arrays, once the step has finished."""
        for target, column in zip(self.into, self.columns, strict=True):
            target[:] = column.numpy()


def scored_rows(plan: StepPlan, ends: np.ndarray) -> list[np.ndarray]:
    """The step's rows that need prompt log-probabilities, by chunk. `ends` is Inputs'."""
    return [
        end - len(work.tokens) + np.arange(len(work.scoring.following))
        for work, end in zip(plan, ends, strict=True)
        if work.scoring
    ]


def score(model: Model, hidden: Tensor, plan: StepPlan) -> list[Scores]:
    """Launches them from the `scored_rows` of `hidden`. Every rank must call it, for its logits."""
    scorings, slabs = [work.scoring for work in plan if work.scoring], []
    targets = upload([np.asarray(scoring.following) for scoring in scorings], model.device)
    chunks = hidden.split([len(ids) for ids in targets])
    for scoring, chunk, ids in zip(scorings, chunks, targets, strict=True):
        for start in range(0, len(ids), SLAB_ROWS):
            end = start + SLAB_ROWS
            logits = model.logits(chunk[start:end])
            if model.ranks.is_driver:
                slabs.append(_score_slab(logits, ids[start:end], scoring.into.rows(start, end)))
    return slabs


def _score_slab(logits: Tensor, ids: Tensor, into: PromptLogprobArrays) -> Scores:
    logprobs = logits.log_softmax(1)
    top = logprobs.topk(into.top_ids.shape[1])
    columns = logprobs.gather(1, ids[:, None].long())[:, 0], top.indices, top.values
    return Scores([column.to("cpu", non_blocking=True) for column in columns], into)
