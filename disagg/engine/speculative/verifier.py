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
from disagg.engine.sampling.sampler import Samples
from disagg.models.model import Model
from disagg.models.step import Step
from disagg_kernels.batch import upload


class TargetOutput(NamedTuple):
    """The target model's pass over a step, before any decoding request's state has changed.
    `following` must get the sampled tokens, and `accept` must run, before the proposer does."""

    step: Step
    ids: Tensor  # [T]
    hidden: Tensor  # [T, hidden]
    following: Tensor  # [T] the token after each
    noise_keys: Tensor  # [decoding requests, 3] the bits of each one's seed, number and temperature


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
    """Verifies `depth` draft tokens of each decoding request."""

    def __init__(self, model: Model, depth: int) -> None:
        self._model, self._depth = model, depth

    def verify(
        self, ids: Tensor, step: Step, after_layers: Callable[[int], None] | None = None
    ) -> TargetOutput:
        """Launches the target model. The updates of recurrent state wait in `step.commits`."""
        step.commits = [] if self._depth else None
        hidden = self._model.forward(ids, step, after_layers=after_layers)
        step.selection = step.placement = None  # or each graph would keep them
        noise_keys = ids.new_zeros(len(step.batch.decode or ()), 3)
        return TargetOutput(step, ids, hidden, ids.roll(-1), noise_keys)

    def accept(
        self, target: TargetOutput, plan: StepPlan, samples: Samples | None
    ) -> Accepted | None:
        """Counts each request's accepted draft tokens, up to any row that is not finite. Only the
        driver rank has samples."""
        draws = [(work.draw, work.drafts) for work in plan if work.decoding and work.draw]
        if not (self._depth and draws and (decode := target.step.batch.decode)):
            return None
        count, width = len(draws), 1 + self._depth
        noise_keys = np.array(
            [(d.sampling.seed, d.number, 0, most) for d, most in draws], np.uint64
        )
        noise_keys.view(np.float64)[:, 2] = [draw.sampling.temperature for draw, _ in draws]
        sent = upload([noise_keys.view(np.int32)], self._model.device)[0].view(torch.int64)
        target.noise_keys[:count], kept = sent[:, :3], decode.kept[:count]
        if samples:
            columns = target.ids, samples.ids, samples.sums.isfinite()
            given, drawn, finite = (x[: count * width].view(count, width) for x in columns)
            right = (drawn[:, :-1] == given[:, 1:]) & finite[:, 1:]
            kept.copy_(1 + right.cumprod(1).sum(1).minimum(sent[:, 3]))
        ranks = self._model.ranks
        if self._model.has_head:
            ranks.broadcast(kept, 0)
        ranks.pipeline.broadcast(kept, ranks.pipeline.size - 1)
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
