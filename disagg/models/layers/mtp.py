"""A checkpoint's multi-token-prediction (MTP) layer.

Its row at position p joins the model's hidden state there with the token at p + 1, and predicts the
one at p + 2. Further drafts come from feeding it its own output.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from disagg.models.fields import Fields
from disagg.models.layers.block import Block
from disagg.models.layers.embedding import EmbeddingAndHead
from disagg.models.layers.norm import RmsNorm
from disagg.models.layers.residual import Sum
from disagg.models.scope import Scope
from disagg.models.step import Step


class MtpNames(NamedTuple):
    """The modules of an MTP layer. The defaults are DeepSeek's."""

    token_norm: str = "enorm"
    hidden_norm: str = "hnorm"
    join: str = "eh_proj"
    norm: str = "shared_head.norm"
    # A module at the checkpoint's root, whose `layers.0` is the block. Without one, everything
    # is in a layer that is numbered after the model's last.
    module: str | None = None


class MtpSpec(NamedTuple):
    """How a family builds its MTP layer, whose residual is always a plain sum."""

    make_block: Callable[[Scope], Block]
    takes_normed: bool = True  # hidden states pass the final norm on their way to it
    names: MtpNames = MtpNames()

    def scope(self, root: Scope, body: Scope, layers: int) -> Scope:
        module = self.names.module
        return replace(root.at(module), layer=layers) if module else body.at_layer(layers)

    def block(self, scope: Scope) -> Block:
        return self.make_block(scope.at("layers.0") if self.names.module else scope)


class MtpLayer:
    """The MTP layer. It uses the model's embedding and head, not a checkpoint's second copies."""

    def __init__(
        self,
        scope: Scope,
        config: Fields,
        form: MtpSpec,
        vocabulary: EmbeddingAndHead,
        norm: RmsNorm,
    ) -> None:
        hidden, eps = config.count("hidden_size"), config.number("rms_norm_eps")
        names = form.names
        self._token_norm, self._hidden_norm, self._norm = (
            RmsNorm(scope.at(name), hidden, eps)
            for name in (names.token_norm, names.hidden_norm, names.norm)
        )
        self._join = scope.dense(scope.plain_matrix(names.join, hidden, 2 * hidden))
        self.block, self._takes_normed = form.block(scope), form.takes_normed
        self._vocabulary, self._model_norm = vocabulary, norm
        # Such a model's later drafts attend to the rows that were selected for its first.
        shares = config.flag("index_share_for_mtp_iteration", False)
        self.shares_selection = shares and bool(config.get("index_topk")) and not scope.on_host
        in_slots = scope.on_host or not all(part.paged for part in self.block.attention.parts)
        self.keeps_state = in_slots and not self.shares_selection

    def __call__(
        self,
        following: Tensor,
        hidden: Tensor,
        step: Step,
        wanted: Tensor | None,
        *,
        own: bool = False,
    ) -> Tensor:
        """Its hidden state at the `wanted` rows. `hidden` is the model's, or else its `own`."""
        residual = self._residual(following, hidden, own)
        self.block(residual, step, wanted)
        return residual.result()

    def write_cache(self, following: Tensor, hidden: Tensor, step: Step) -> None:
        self.block.write_cache(self._residual(following, hidden, own=False), step)

    def _residual(self, following: Tensor, hidden: Tensor, own: bool) -> Sum:
        if self._takes_normed:
            hidden = (self._norm if own else self._model_norm)(hidden)
        inputs = self._token_norm(self._vocabulary.embed(following)), self._hidden_norm(hidden)
        return Sum(self._join(torch.cat(inputs, 1)))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.logits(self._norm(hidden))
