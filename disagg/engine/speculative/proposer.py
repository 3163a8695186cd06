"""Speculative decoding's proposer: makes draft tokens with the checkpoint's MTP layer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from disagg.engine.speculative.verifier import TargetOutput
from disagg.kv_cache.pools import CachePools
from disagg.models.layers.mtp import MtpLayer, Projected
from disagg.models.layers.streams import concurrently
from disagg.models.layers.token_split import WholeRows
from disagg.models.model import Model
from disagg.models.step import Step
from disagg_kernels.indexer import Selection
from disagg_kernels.sampling import Rules


class Proposer:
    """Writes as many draft tokens as the step verified to `drafts` [slots + 1, most]. After a step
    with none, it only fills the MTP layer's KV cache."""

    def __init__(self, model: Model, cache: CachePools, drafts: Tensor) -> None:
        self._model, self._cache, self._drafts = model, cache, drafts

    def propose(self, target: TargetOutput) -> None:
        """Commits the accepted tokens to the indexers' pools, beside any MTP layer's passes."""
        # Each holds a layer's inputs, which a graph must not keep.
        commits, target.step.commits = target.step.commits or [], None
        # Not on the layers' own second stream, where the MTP layer's indexer would wait for these.
        layer, beside = self._model.draft, partial(concurrently, device=target.ids.device, stream=1)
        depth = target.depth if layer and target.step.batch.decode else 0
        rules = beside(partial(_rules_of_drafts, target)) if depth else None
        later = [beside(partial(self._later_step, target, n)) for n in range(depth - 1)]
        committed = commits and beside(lambda: [run() for run in commits])
        step = replace(target.step, rows=WholeRows(self._model.ranks))
        if layer and rules:
            self._draft(layer, target._replace(step=step), rules, later)
        elif layer:
            layer.write_cache(target.following, target.hidden, step)
        if committed:
            committed()
        if target.depth and self._model.ranks.pipeline.size > 1:
            # The driver must not offer a freed slot to a KV transfer before every stage's commits.
            self._model.ranks.pipeline.sum(target.ids[:1].clone())

    def _draft(
        self,
        layer: MtpLayer,
        target: TargetOutput,
        rules: Callable[[], list[Rules]],
        later: list[Callable[[], Step]],
    ) -> None:
        step, drafts, own = target.step, list[Tensor](), list[Projected]()
        decode = step.batch.decode
        assert decode
        last = decode.starts[:-1] + decode.kept - 1  # first, or it would wait for the projection
        state, shared = layer(target.following, layer.project(target.hidden), step, last), None
        if layer.shares_selection and step.selection:
            shared = Selection(*(column.index_select(0, last) for column in step.selection))
        *earlier_rules, last_rules = rules()
        for join, rule in zip(later, earlier_rules, strict=True):
            logits = layer.logits(state)
            own.append(layer.project(state, own=True))  # now, as the draw leaves memory idle
            drafts.append(self._choose(logits, rule))
            step = join()
            assert step.batch.decode
            step.selection, step.selection_is_shared = shared, shared is not None
            if layer.keeps_state and len(drafts) > 1:
                ids, rows = _by_request(drafts), step.batch.decode.starts[1:] - 1
                state = layer(ids, lambda: _by_request([each() for each in own]), step, rows)
            else:
                state = layer(drafts[-1], own[-1], step, None)
        drafts.append(self._choose(layer.logits(state), last_rules))
        self._drafts[decode.slots, : target.depth] = torch.stack(drafts, 1)

    def _later_step(self, target: TargetOutput, number: int) -> Step:
        """The MTP layer's pass over one of its own draft tokens. It may leave no trace in a slot,
        so a layer that keeps state there runs all the drafts so far again."""
        decode, model = target.step.batch.decode, self._model
        assert decode and model.draft
        length, skip = (number + 1, 0) if model.draft.keeps_state else (1, number)
        batch = decode.after_kept(length, model.kernels.uses("reference"), skip)
        return model.begin(batch, self._cache)

    def _choose(self, logits: Tensor, rules: Rules) -> Tensor:
        """A draft is drawn by the rules and with the noise that will verify it. So a layer that has
        the model's distribution is always right, at any temperature."""
        ranks = self._model.ranks
        if not ranks.is_driver:
            return ranks.broadcast(logits.new_empty(len(logits), dtype=torch.int64), 0)
        return ranks.broadcast(self._model.sampling.pick_tokens(logits, rules), 0)


def _rules_of_drafts(target: TargetOutput) -> list[Rules]:
    decode = target.step.batch.decode
    assert decode
    return [target.rules.ahead(decode.kept + number) for number in range(target.depth)]


def _by_request(passes: list[Tensor]) -> Tensor:
    """The rows of several passes, each request's together."""
    return torch.stack(passes, 1).flatten(0, 1)
