"""Speculative decoding's proposer: makes draft tokens with the checkpoint's MTP layer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from disagg.engine.speculative.verifier import TargetOutput
from disagg.kv_cache.pools import CachePools
from disagg.models.layers.mtp import MtpLayer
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
        passes = range(target.depth - 1 if layer else 0)
        later = [beside(partial(self._later_step, target, n)) for n in passes]
        committed = commits and beside(lambda: [run() for run in commits])
        if layer:
            self._draft(layer, target, later)
        if committed:
            committed()
        if target.depth and self._model.ranks.pipeline.size > 1:
            # The driver must not offer a freed slot to a KV transfer before every stage's commits.
            self._model.ranks.pipeline.sum(target.ids[:1].clone())

    def _draft(
        self, layer: MtpLayer, target: TargetOutput, later: list[Callable[[], Step]]
    ) -> None:
        step, depth, _, hidden, following, rules = target
        step = replace(step, rows=WholeRows(self._model.ranks))
        if not (decode := step.batch.decode) or not depth:
            layer.write_cache(following, hidden, step)
            return
        last = decode.starts[:-1] + decode.kept - 1
        states, shared = [layer(following, hidden, step, last)], None
        if layer.shares_selection and step.selection:
            shared = Selection(*(column.index_select(0, last) for column in step.selection))
        drafts = [self._choose(layer, states[-1], rules.ahead(decode.kept))]
        for join in later:
            step = join()
            assert step.batch.decode
            step.selection, step.selection_is_shared = shared, shared is not None
            ids, own, rows = drafts[-1], states[-1], None
            if layer.keeps_state and len(drafts) > 1:
                ids, own = torch.stack(drafts, 1).flatten(), torch.stack(states, 1).flatten(0, 1)
                rows = step.batch.decode.starts[1:] - 1
            states.append(layer(ids, own, step, rows, own=True))
            drafts.append(self._choose(layer, states[-1], rules.ahead(1)))
        self._drafts[decode.slots, :depth] = torch.stack(drafts, 1)

    def _later_step(self, target: TargetOutput, number: int) -> Step:
        """The MTP layer's pass over one of its own draft tokens. It may leave no trace in a slot,
        so a layer that keeps state there runs all the drafts so far again."""
        decode, model = target.step.batch.decode, self._model
        assert decode and model.draft
        length, skip = (number + 1, 0) if model.draft.keeps_state else (1, number)
        batch = decode.after_kept(length, model.kernels.uses("reference"), skip)
        return model.begin(batch, self._cache)

    def _choose(self, layer: MtpLayer, state: Tensor, rules: Rules) -> Tensor:
        """A draft is drawn by the rules and with the noise that will verify it. So a layer that has
        the model's distribution is always right, at any temperature."""
        logits, ranks = layer.logits(state), self._model.ranks
        if not ranks.is_driver:
            return ranks.broadcast(state.new_empty(len(state), dtype=torch.int64), 0)
        return ranks.broadcast(self._model.sampling.pick_tokens(logits, rules), 0)
