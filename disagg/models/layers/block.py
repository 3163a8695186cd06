"""A layer of the model: attention, then a feed-forward, each inside a residual connection."""

from typing import Protocol

import torch
from torch import Tensor

from disagg.kv_cache.parts import CachePart
from disagg.models.fields import Fields
from disagg.models.layers.mlp import Mlp, Moe
from disagg.models.layers.norm import RmsNorm
from disagg.models.layers.residual import HyperConnection, Residual, SublayerInput
from disagg.models.scope import Scope
from disagg.models.step import Step
from disagg_kernels.hyper_connections import Connection, hyper_read, hyper_write
from disagg_kernels.rounding import Activations


class Attention(Protocol):
    parts: list[CachePart]
    rounding: int | None  # of its first projection

    def __call__(self, x: Activations, step: Step) -> Tensor: ...


class Block:
    """A decoder layer. Its attention and its feed-forward give terms of a sum over the ranks."""

    def __init__(self, scope: Scope, config: Fields, attention: Attention, mlp: Mlp | Moe) -> None:
        self.attention, self._mlp = attention, mlp
        self.has_experts = isinstance(mlp, Moe)
        self.roundings = attention.rounding, mlp.rounding
        hidden, eps = config.count("hidden_size"), config.number("rms_norm_eps")
        self._before_attention, self._before_mlp = (
            SublayerInput(
                RmsNorm(scope.at(norm), hidden, eps, rounding=rounding),
                self._connection(scope, config, name, rounding),
            )
            for norm, name, rounding in (
                ("input_layernorm", "attn", attention.rounding),
                ("post_attention_layernorm", "ffn", mlp.rounding),
            )
        )

    def __call__(self, residual: Residual, step: Step, wanted: Tensor | None = None) -> None:
        """Runs the layer. Every token reaches the KV cache; only the `wanted` rows go on."""
        rows, mlp = step.rows, self._mlp
        x = rows.gather_input(residual.read(self._before_attention))
        residual.write(rows.reduce(self.attention(x, step)))
        if wanted is not None:
            residual.keep(wanted)
        if wanted is None or len(wanted):
            x = rows.gather_input(residual.read(self._before_mlp))
            residual.write(rows.reduce(mlp(x, rows.spare) if isinstance(mlp, Moe) else mlp(x)))

    def write_cache(self, residual: Residual, step: Step) -> None:
        """For a last layer whose output nobody reads. Attention may then skip its queries."""
        write = getattr(self.attention, "write_cache", self.attention)
        write(step.rows.gather_input(residual.read(self._before_attention)), step)

    def _connection(
        self, scope: Scope, config: Fields, name: str, rounding: int | None
    ) -> HyperConnection | None:
        return None


class HyperBlock(Block):
    def _connection(
        self, scope: Scope, config: Fields, name: str, rounding: int | None
    ) -> HyperConnection:
        streams = config.count("hc_mult")
        logits, hidden = streams * (streams + 2), config.count("hidden_size")
        rounds = config.count("hc_sinkhorn_iters")
        weights = Connection(
            scope.tensor(f"hc_{name}_fn", logits, streams * hidden),
            scope.tensor(f"hc_{name}_base", logits, dtype=torch.float32),
            scope.tensor(f"hc_{name}_scale", 3, dtype=torch.float32),
            config.number("hc_eps"),
            rounds,
        )
        read = scope.bind(
            hyper_read, streams=streams, hidden=hidden, rounds=rounds, rounding=rounding
        )
        return HyperConnection(
            weights, read, scope.bind(hyper_write, streams=streams, hidden=hidden)
        )
