"""Speculative decoding's verifier: runs the target model on draft tokens, and accepts some.

Each request runs its last token and its draft tokens, and every row is sampled as it would be
alone. A draft token is accepted only if it is the token that was sampled before it. So the output
is that of plain decoding, at any temperature, and a bad or stale draft costs only time.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.engine.plan import UNREAD, Draw, StepPlan
from disagg.engine.request import Token
from disagg.engine.sampling.sampler import Samples, rule_of
from disagg.models.model import Model
from disagg.models.step import Step
from disagg_kernels.batch import upload
from disagg_kernels.sampling import Rule, Rules


class TargetOutput(NamedTuple):
    """The target model's pass over a step, before any decoding request's state has changed.
    `following` must get the sampled tokens, and `accept` must run, before the proposer does."""

    step: Step
    depth: int  # each decoding request's draft tokens
    ids: Tensor  # [T]
    hidden: Tensor  # [T, hidden]
    following: Tensor  # [T] the token after each
    rules: Rules  # of each decoding request's first draw


class Accepted(NamedTuple):
    """How many tokens each decoding request gets from a step."""

    counts: Tensor  # [decoding requests] the tokens that each gets, on their way to the host
    width: int  # of the rows that each had

    def gather(self, rows: list[Token | None]) -> list[Token | None]:
        """Turns a token for each row into one for each request, with its others in `more`."""
        tokens = []
        for n, count in enumerate(self.counts.tolist()):
            first, *more = rows[n * self.width : n * self.width + count]
            tokens.append(first and first._replace(more=tuple(filter(None, more))))
        return tokens + rows[len(tokens) * self.width :]


class Verifier:
    def __init__(self, model: Model) -> None:
        self._model, self._greedy = model, Rules.send([Rule()], model.vocab_size, model.device)

    def verify(
        self, ids: Tensor, step: Step, depth: int, forward: Callable[[Tensor, Step], Tensor]
    ) -> TargetOutput:
        """Launches the target model on `depth` draft tokens of each decoding request. With any,
        the updates of recurrent state wait in `step.commits`."""
        step.commits = [] if depth else None
        hidden = forward(ids, step)
        step.selection = step.placement = None  # or each graph would keep them
        records = self._greedy.records.repeat(len(step.batch.decode or ()) * bool(depth), 1)
        rules = self._greedy._replace(records=records)
        return TargetOutput(step, depth, ids, hidden, ids.roll(-1), rules)

    def accept(
        self, target: TargetOutput, plan: StepPlan, samples: Samples | None
    ) -> Accepted | None:
        """Counts each request's accepted draft tokens, up to any row that is not finite. Only the
        driver rank has samples."""
        works = [work for work in plan if work.decoding and work.draw]
        if not (target.depth and works and (decode := target.step.batch.decode)):
            return None
        model, count, width = self._model, len(works), 1 + target.depth
        kept = decode.kept[:count]
        if samples:
            if model.has_draft:
                rules = [rule_of(work.draw._replace(mask=None)) for work in works if work.draw]
                sent = Rules.send(rules, model.vocab_size, model.device)
                target.rules.records[:count] = sent.records
            (most,) = upload([np.array([work.drafts for work in works])], model.device)
            columns = target.ids, samples.ids, samples.sums
            given, drawn, sums = (x[: count * width].view(count, width) for x in columns)
            right = (drawn[:, :-1] == given[:, 1:]) & (sums[:, 1:].abs() < torch.inf)
            torch.add(right.cumprod(1).sum(1).minimum(most), 1, out=kept)
        if model.has_head:
            model.ranks.broadcast(kept, 0)
        model.ranks.pipeline.broadcast(kept, model.ranks.pipeline.size - 1)
        return Accepted(kept.to("cpu", non_blocking=True), width)


def with_drafts(draws: Sequence[Draw], plan: StepPlan, depth: int) -> list[Draw]:
    """Expands a step's draws to one for each sampled row, draft tokens included."""
    rows: list[Draw] = []
    for draw, work in zip(draws, (work for work in plan if work.draw), strict=True):
        rows.append(draw)
        if work.decoding:
            numbers = range(draw.number + 1, draw.number + 1 + work.drafts)
            rows += [Draw(draw.sampling, number, draw.logprobs) for number in numbers]
            rows += [UNREAD] * (depth - work.drafts)
    return rows
