"""Attention residuals. Every few layers the running sum is banked and starts again, and each
sublayer reads a learned mixture of the bank and the sum. Nothing crosses tokens, so none is cached.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from disagg.models.fields import Fields
from disagg.models.layers.block import Block
from disagg.models.layers.residual import Residual, SublayerInput
from disagg.models.scope import Scope
from disagg_kernels.attention_residuals import depth_read
from disagg_kernels.rounding import Activations, plain


class AttentionResiduals:
    """The queries of the whole model. Called with a step's embeddings, it starts their residual."""

    def __init__(self, body: Scope, blocks: Sequence[Block], config: Fields) -> None:
        hidden, layers = config.count("hidden_size"), config.count("num_hidden_layers")

        def query(scope: Scope, name: str) -> Tensor:
            """A sublayer's query, with the weight of the candidates' norm folded in."""
            gain = scope.tensor(f"{name}_res_norm.weight", hidden, dtype=torch.float32)
            return gain * scope.tensor(f"{name}_res_proj.weight", hidden, dtype=torch.float32)

        self.queries = [
            query(body.at_layer(layer), name)
            for layer in range(layers)
            for name in ("self_attention", "mlp")
        ]
        self.last_query = query(body, "output_attn")
        self.reads_a_block = 2 * config.count("attn_res_block_size")
        self.eps = config.number("rms_norm_eps")
        # These are all one function, and the self-check tries it with each rounding.
        for rounding in dict.fromkeys([None, *(r for block in blocks for r in block.roundings)]):
            self.mix = body.bind(depth_read, hidden=hidden, rounding=rounding)

    def __call__(self, x: Tensor) -> Residual:
        return _Banked(self, x)


class _Banked:
    """The attention residual of one step. The next read adds an output, in the same launch."""

    def __init__(self, model: AttentionResiduals, x: Tensor) -> None:
        self._model, self._sum = model, x
        self._output: Tensor | None = None
        self._bank = x.new_empty(-(-len(model.queries) // model.reads_a_block), *x.shape)
        self._reads, self._banked, self._restarts = 0, 0, False

    def read(self, sublayer: SublayerInput) -> Activations:
        norm = sublayer.norm
        x = self._mixture(self._model.queries[self._reads], norm.weight, norm.rounding)
        self._restarts = self._reads % self._model.reads_a_block == 0
        if self._restarts:
            self._bank[self._banked] = self._sum
            self._banked += 1
        self._reads += 1
        return x

    def write(self, output: Tensor) -> None:
        self._sum, self._output = (output, None) if self._restarts else (self._sum, output)

    def keep(self, rows: Tensor) -> None:
        self._sum, self._bank = self._sum.index_select(0, rows), self._bank.index_select(1, rows)
        if self._output is not None:
            self._output = self._output.index_select(0, rows)

    def result(self) -> Tensor:
        return plain(self._mixture(self._model.last_query, None, None))

    def carried(self, layer: int) -> list[Tensor]:
        self._reads = 2 * layer
        self._banked = -(-self._reads // self._model.reads_a_block)
        total = self._sum if self._output is None else self._sum + self._output
        return [total, self._bank[: self._banked]]

    def _mixture(self, query: Tensor, weight: Tensor | None, rounding: int | None) -> Activations:
        candidates = self._sum, self._output, self._bank, self._banked
        return self._model.mix(*candidates, query, weight, self._model.eps, rounding)
