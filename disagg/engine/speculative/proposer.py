"""Speculative decoding's proposer: makes draft tokens with the checkpoint's MTP layer."""

from dataclasses import replace

import torch
from torch import Tensor

from disagg.engine.speculative.verifier import TargetOutput
from disagg.kv_cache.pools import CachePools
from disagg.models.layers.mtp import MtpLayer
from disagg.models.layers.second_stream import concurrently
from disagg.models.layers.token_split import WholeRows
from disagg.models.model import Model
from disagg_kernels.batch import Sequences
from disagg_kernels.indexer import Selection
from disagg_kernels.sampling import Rules


class Proposer:
    """Writes as many draft tokens as the step verified to `drafts` [slots + 1, most]. After a step
    with none, it only fills the MTP layer's KV cache."""

    def __init__(self, model: Model, cache: CachePools, drafts: Tensor) -> None:
        self._model, self._cache, self._drafts = model, cache, drafts

    def propose(self, target: TargetOutput) -> None:
        """Commits the accepted tokens' recurrent state, and launches any MTP layer beside that."""
        # Each holds a layer's inputs, which a graph must not keep.
        commits, target.step.commits = target.step.commits or [], None
        committed = commits and concurrently(lambda: [run() for run in commits], target.ids.device)
        if self._model.draft:
            self._draft(self._model.draft, target)
        if committed:
            committed()
        if target.depth and self._model.ranks.pipeline.size > 1:
            # The driver must not offer a freed slot to a KV transfer before every stage's commits.
            self._model.ranks.pipeline.sum(target.ids[:1].clone())

    def _draft(self, layer: MtpLayer, target: TargetOutput) -> None:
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
        for length in range(1, depth):
            first = 0 if layer.keeps_state else length - 1
            inputs = (torch.stack(x[first:], 1) for x in (drafts, states))
            states.append(self._extend(layer, decode, first, shared, *inputs))
            drafts.append(self._choose(layer, states[-1], rules.ahead(1)))
        self._drafts[decode.slots, :depth] = torch.stack(drafts, 1)

    def _extend(
        self,
        layer: MtpLayer,
        decode: Sequences,
        first: int,
        shared: Selection | None,
        drafts: Tensor,
        states: Tensor,
    ) -> Tensor:
        """The MTP layer's next hidden state, from the draft tokens from the `first` on. None may
        leave a trace in a slot, so a layer that keeps state there runs all of them again."""
        length, reads = drafts.shape[1], self._model.kernels.uses("reference")
        batch = decode.after_kept(length, reads, first)
        assert batch.decode
        step = self._model.begin(batch, self._cache)
        step.selection, step.selection_is_shared = shared, shared is not None
        last = batch.decode.starts[1:] - 1 if length > 1 else None
        return layer(drafts.flatten(), states.flatten(0, 1), step, last, own=True)

    def _choose(self, layer: MtpLayer, state: Tensor, rules: Rules) -> Tensor:
        """A draft is drawn by the rules and with the noise that will verify it. So a layer that has
        the model's distribution is always right, at any temperature."""
        logits, ranks = layer.logits(state), self._model.ranks
        if not ranks.is_driver:
            return ranks.broadcast(state.new_empty(len(state), dtype=torch.int64), 0)
        return ranks.broadcast(self._model.pick_tokens(logits, rules), 0)
