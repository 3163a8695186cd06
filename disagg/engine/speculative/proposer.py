"""Speculation on the device: verifying a step's drafts, keeping the right ones, and drafting anew.

Each request runs its last token and `depth` drafts. Every row is sampled as it would be alone. A
draft stands only if it is the token that was sampled before it. So the output is that of plain
decoding, at any temperature, and a bad or stale draft costs only time.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.engine.plan import UNREAD, Draw, StepPlan
from disagg.engine.request import Token
from disagg.engine.sampling.sampler import Samples
from disagg.kv_cache.pools import CachePools
from disagg.models.model import Model
from disagg.models.step import Step
from disagg_kernels.batch import Sequences, upload
from disagg_kernels.sampling.noise import gumbel_noise

# A draft is the best of this many candidates under the noise that will verify it, so a layer
# that has the model's distribution is right at any temperature, if the token is among them.
CANDIDATES = 16


class Verified(NamedTuple):
    """A step that has changed no decoding request's state yet. Its `following` must get the tokens
    that were sampled, and it must be accepted, before it is drafted from."""

    step: Step
    ids: Tensor  # [T]
    hidden: Tensor  # [T, hidden]
    following: Tensor  # [T] the token after each
    keys: Tensor  # [decoding requests, 3] the bits of each one's seed, number and temperature


class Accepted(NamedTuple):
    counts: Tensor  # [decoding requests] the tokens that each gets, on their way to the host
    width: int  # of the rows that each had

    def gather(self, rows: list[Token | None]) -> list[Token | None]:
        """From a token for each row to one for each request, which holds its others."""
        tokens = []
        for n, count in enumerate(self.counts.tolist()):
            first, *more = rows[n * self.width : n * self.width + count]
            tokens.append(first and first._replace(more=tuple(filter(None, more))))
        return tokens + rows[len(tokens) * self.width :]


class Drafter:
    """It writes to `drafts` [slots + 1, depth]. With a depth of 0 it only fills the draft layer's
    cache, for another worker."""

    def __init__(self, model: Model, cache: CachePools, drafts: Tensor) -> None:
        assert model.draft
        self._model, self._layer, self._cache = model, model.draft, cache
        self._drafts, self._depth = drafts, drafts.shape[1]

    def verify(
        self, ids: Tensor, step: Step, after_layers: Callable[[int], None] | None = None
    ) -> Verified:
        step.commits = [] if self._depth else None
        hidden = self._model.forward(ids, step, after_layers=after_layers)
        step.selection = step.placement = None  # or each graph would keep them
        keys = ids.new_zeros(len(step.batch.decode or ()), 3)
        return Verified(step, ids, hidden, ids.roll(-1), keys)

    def accept(
        self, verified: Verified, plan: StepPlan, samples: Samples | None
    ) -> Accepted | None:
        """Only rank 0 has samples. A draft's row that is not finite is left for the next step."""
        draws = [(work.draw, work.drafts) for work in plan if work.decoding and work.draw]
        if not (self._depth and (decode := verified.step.batch.decode)):
            return None
        count, width = len(draws), 1 + self._depth
        keys = np.array([(d.sampling.seed, d.number, 0, most) for d, most in draws], np.uint64)
        keys.view(np.float64)[:, 2] = [draw.sampling.temperature for draw, _ in draws]
        sent = upload([keys.view(np.int32)], self._model.device)[0].view(torch.int64)
        verified.keys[:count], kept = sent[:, :3], decode.kept[:count]
        if samples:
            columns = verified.ids, samples.ids, samples.sums.isfinite()
            given, drawn, finite = (x[: count * width].view(count, width) for x in columns)
            right = (drawn[:, :-1] == given[:, 1:]) & finite[:, 1:]
            kept.copy_(1 + right.cumprod(1).sum(1).minimum(sent[:, 3]))
        self._model.ranks.broadcast(kept, 0)
        return Accepted(kept.to("cpu", non_blocking=True), width)

    def draft(self, verified: Verified) -> None:
        step, _, hidden, following, keys = verified
        commits, step = step.commits or [], replace(step, commits=None)
        while commits:  # each holds a layer's inputs, which a graph must not keep
            commits.pop()()
        if not (decode := step.batch.decode) or not self._depth:
            self._layer(following, hidden, step, following[:0])
            return
        states = [self._layer(following, hidden, step, decode.starts[:-1] + decode.kept - 1)]
        drafts = [self._choose(states[-1], keys, decode.kept)]
        for length in range(1, self._depth):
            states.append(self._go_on(decode, torch.stack(drafts, 1), torch.stack(states, 1)))
            drafts.append(self._choose(states[-1], keys, decode.kept + length))
        self._drafts[decode.slots] = torch.stack(drafts, 1)

    def _go_on(self, decode: Sequences, drafts: Tensor, states: Tensor) -> Tensor:
        """All the drafts so far run again, since none of them may leave a trace in a slot."""
        batch = decode.after_kept(drafts.shape[1], self._model.kernels.uses("reference"))
        assert batch.decode
        step, last = self._model.begin(batch, self._cache), batch.decode.starts[1:] - 1
        return self._layer(drafts.flatten(), states.flatten(0, 1), step, last, own=True)

    def _choose(self, state: Tensor, keys: Tensor, ahead: Tensor) -> Tensor:
        """The token that comes `ahead` of the step's first draw."""
        logits = self._layer.logits(state)
        scores, ids = logits.topk(min(CANDIDATES, logits.shape[1]), sorted=False)
        seeds, numbers, temperatures = keys.split(1, 1)
        noise = gumbel_noise(seeds, numbers + ahead[:, None], ids)
        best = (scores + temperatures.view(torch.float64) * noise).argmax(1, keepdim=True)
        return self._model.ranks.broadcast(ids.gather(1, best).flatten(), 0)


def with_drafts(draws: Sequence[Draw], plan: StepPlan, depth: int) -> list[Draw]:
    """A draw for every row that is sampled after."""
    rows: list[Draw] = []
    for draw, work in zip(draws, (work for work in plan if work.draw), strict=True):
        rows.append(draw)
        if work.decoding:
            numbers = range(draw.number + 1, draw.number + 1 + work.drafts)
            rows += [Draw(draw.sampling, number, draw.logprobs) for number in numbers]
            rows += [UNREAD] * (depth - work.drafts)
    return rows
