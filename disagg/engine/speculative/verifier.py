"""Speculative decoding's verifier: runs the target model on draft tokens, and accepts some.

Each request runs its last token and its draft tokens, and every row is sampled as it would be
alone. A draft token is accepted only if it is the token that was sampled before it. So the output
is that of plain decoding, at any temperature, and a bad or stale draft costs only time.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from disagg.engine.plan import UNREAD, Draw, StepPlan
from disagg.engine.request import Token
from disagg.engine.sampling.sampler import Samples
from disagg.models.layers.streams import concurrently
from disagg.models.model import Model
from disagg.models.step import Step
from disagg_kernels.sampling import Rule, Rules


class TargetOutput(NamedTuple):
    """The target model's pass over a step, before any decoding request's state has changed.
    `accept` must run before the proposer does."""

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

    @classmethod
    def of(cls, target: TargetOutput, count: int) -> "Accepted | None":
        """Of the first `count` requests, once `accept` has been launched."""
        if not (target.depth and count and (decode := target.step.batch.decode)):
            return None
        return cls(decode.kept[:count].to("cpu", non_blocking=True, copy=True), 1 + target.depth)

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
        greedy, rows = self._greedy, len(step.batch.decode or ()) * bool(depth)
        join = concurrently(lambda: (ids.roll(-1), greedy.records.repeat(rows, 1)), ids.device, 1)
        hidden = forward(ids, step)
        step.selection = step.placement = None  # or each graph would keep them
        following, records = join()
        return TargetOutput(step, depth, ids, hidden, following, greedy._replace(records=records))

    def accept(
        self, target: TargetOutput, rows: Tensor | slice, count: int, samples: Samples | None
    ) -> None:
        """Takes the tokens that were sampled after these `rows`, of which `count` decoding requests
        have the first. Counts what each keeps. Only the driver rank has samples."""
        model, decode, width = self._model, target.step.batch.decode, 1 + target.depth
        if model.draft and (sampled := len(rows) if isinstance(rows, Tensor) else rows.stop):
            ids = samples.ids if samples else target.ids.new_empty(sampled)
            target.following[rows] = model.ranks.broadcast(ids, 0)
        if not (target.depth and count and decode):
            return
        kept, verified = decode.kept[:count], count * width
        if samples:
            given, (rules, options, *_) = target.ids[:verified].view(count, width), samples.settings
            drawn = samples.table[0, :verified]
            assert model.sampling.accept_drafts
            model.sampling.accept_drafts(given, drawn, options[:verified], kept)
            if model.draft:
                target.rules.copy_unmasked(rules.records[:verified:width])
        if model.has_head:
            model.ranks.broadcast(kept, 0)
        model.ranks.pipeline.broadcast(kept, model.ranks.pipeline.size - 1)


def with_drafts(draws: list[Draw], plan: StepPlan, depth: int) -> list[Draw]:
    """Expands a step's draws to one for each sampled row, draft tokens included."""
    if not depth:
        return draws
    rows: list[Draw] = []
    for draw, work in zip(draws, (work for work in plan if work.draw), strict=True):
        rows.append(draw)
        if work.decoding:
            numbers = range(draw.number + 1, draw.number + 1 + work.drafts)
            rows += [Draw(draw.sampling, number, draw.logprobs) for number in numbers]
            rows += [UNREAD] * (depth - work.drafts)
    return rows
