"""Speculative decoding's proposer: makes draft tokens with the checkpoint's MTP layer."""

from dataclasses import replace

import torch
from torch import Tensor

from disagg.engine.speculative.verifier import TargetOutput
from disagg.kv_cache.pools import CachePools
from disagg.models.layers.mtp import MtpLayer
from disagg.models.layers.token_split import WholeRows
from disagg.models.model import Model
from disagg_kernels.batch import Sequences
from disagg_kernels.sampling.noise import gumbel_noise

# A draft is the best of this many candidates under the noise that will verify it, so a layer
# that has the model's distribution is right at any temperature, if the token is among them.
CANDIDATES = 16


class Proposer:
    """Writes draft tokens to `drafts` [slots + 1, depth]. With a depth of 0 it only fills the MTP
    layer's KV cache, for a decode worker."""

    def __init__(self, model: Model, cache: CachePools, drafts: Tensor) -> None:
        self._model, self._cache = model, cache
        self._drafts, self._depth = drafts, drafts.shape[1]

    def propose(self, target: TargetOutput) -> None:
        """Commits the accepted tokens' recurrent state, and launches the MTP layer."""
        commits = target.step.commits or []
        while commits:  # each holds a layer's inputs, which a graph must not keep
            commits.pop()()
        if self._model.draft:
            self._draft(self._model.draft, target)
        if self._depth and target.step.batch.decode and self._model.ranks.pipeline.size > 1:
            # The driver must not offer a freed slot to a KV transfer before every stage's commits.
            self._model.ranks.pipeline.sum(target.ids[:1].clone())

    def _draft(self, layer: MtpLayer, target: TargetOutput) -> None:
        step, _, hidden, following, noise_keys = target
        step = replace(step, commits=None, rows=WholeRows(self._model.ranks))
        if not (decode := step.batch.decode) or not self._depth:
            layer(following, hidden, step, following[:0])
            return
        states = [layer(following, hidden, step, decode.starts[:-1] + decode.kept - 1)]
        drafts = [self._choose(layer, states[-1], noise_keys, decode.kept)]
        for length in range(1, self._depth):
            states.append(
                self._extend(layer, decode, torch.stack(drafts, 1), torch.stack(states, 1))
            )
            drafts.append(self._choose(layer, states[-1], noise_keys, decode.kept + length))
        self._drafts[decode.slots] = torch.stack(drafts, 1)

    def _extend(self, layer: MtpLayer, decode: Sequences, drafts: Tensor, states: Tensor) -> Tensor:
        """The MTP layer's next hidden state. All draft tokens so far run again, since none may
        leave a trace in a slot."""
        batch = decode.after_kept(drafts.shape[1], self._model.kernels.uses("reference"))
        assert batch.decode
        step, last = self._model.begin(batch, self._cache), batch.decode.starts[1:] - 1
        return layer(drafts.flatten(), states.flatten(0, 1), step, last, own=True)

    def _choose(self, layer: MtpLayer, state: Tensor, noise_keys: Tensor, ahead: Tensor) -> Tensor:
        """The draft for the token that comes `ahead` of the step's first."""
        logits = layer.logits(state)
        if not self._model.ranks.is_driver:
            return self._model.ranks.broadcast(ahead.new_empty(len(state), dtype=torch.int64), 0)
        scores, ids = logits.topk(min(CANDIDATES, logits.shape[1]), sorted=False)
        seeds, numbers, temperatures = noise_keys.split(1, 1)
        noise = gumbel_noise(seeds, numbers + ahead[:, None], ids)
        best = (scores + temperatures.view(torch.float64) * noise).argmax(1, keepdim=True)
        return self._model.ranks.broadcast(ids.gather(1, best).flatten(), 0)
