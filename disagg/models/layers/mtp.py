"""A checkpoint's multi-token-prediction (MTP) layer.

Its row at position p joins the model's hidden state there with the token at p + 1, and predicts the
one at p + 2. Further drafts come from feeding it its own output. The joining projection is a sum of
two products, so that the hidden state's can run while the token is still being drawn.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from disagg.models.fields import Fields
from disagg.models.layers.block import Block
from disagg.models.layers.embedding import EmbeddingAndHead
from disagg.models.layers.norm import RmsNorm
from disagg.models.layers.residual import SublayerInput, Sum
from disagg.models.layers.streams import concurrently
from disagg.models.scope import Scope
from disagg.models.step import Step
from disagg_kernels.rounding import plain

# Waits for the projected hidden states, and gives them.
Projected = Callable[[], Tensor]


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
        halves = scope.plain_matrix(names.join, hidden, 2 * hidden).chunk(2, 1)
        self._of_token, self._of_hidden = (scope.dense(half.contiguous()) for half in halves)
        self.block, self._takes_normed = form.block(scope), form.takes_normed
        self._vocabulary, self._model_norm = vocabulary, norm
        # Such a model's later drafts attend to the rows that were selected for its first.
        shares = config.flag("index_share_for_mtp_iteration", False)
        self.shares_selection = shares and bool(config.get("index_topk")) and not scope.on_host
        in_slots = scope.on_host or not all(part.paged for part in self.block.attention.parts)
        self.keeps_state = in_slots and not self.shares_selection

    def project(self, hidden: Tensor, *, own: bool = False) -> Projected:
        """Starts on the model's hidden states, or else its `own`, beside the next kernels."""

        def launch() -> Tensor:
            x = self._model_norm(hidden) if self._takes_normed and not own else hidden
            return self._of_hidden(self._hidden_norm(x))

        return concurrently(launch, hidden.device)

    def __call__(
        self, following: Tensor, projected: Projected, step: Step, wanted: Tensor | None
    ) -> Tensor:
        """Its hidden state at the `wanted` rows, after its final norm if it takes them so."""
        residual = self._residual(following, projected)
        self.block(residual, step, wanted)
        if self._takes_normed:
            return plain(residual.read(SublayerInput(self._norm)))
        return residual.result()

    def write_cache(self, following: Tensor, hidden: Tensor, step: Step) -> None:
        self.block.write_cache(self._residual(following, self.project(hidden)), step)

    def _residual(self, following: Tensor, projected: Projected) -> Sum:
        residual = Sum(self._of_token(self._token_norm(self._vocabulary.embed(following))))
        residual.write(projected())
        return residual

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.logits(hidden if self._takes_normed else self._norm(hidden))
