"""Kimi delta attention (KDA): the gated delta rule, with a decay for each key channel."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from disagg.distributed.tensor_parallel import Share
from disagg.models.fields import Fields
from disagg.models.layers.delta_rule import DeltaRule
from disagg.models.layers.linear import Linear
from disagg.models.scope import Scope
from disagg.models.step import Step
from disagg_kernels.kda import Decay
from disagg_kernels.rounding import Activations


class KdaShape(NamedTuple):
    heads: int
    dim: int
    taps: int

    @classmethod
    def read(cls, config: Fields) -> "KdaShape":
        kda = config.section("linear_attn_config")
        return cls(
            kda.count("num_heads", config.get("linear_num_heads")),
            kda.count("head_dim", config.get("linear_head_dim")),
            kda.count("short_conv_kernel_size", config.get("linear_conv_kernel_dim", 4), least=2),
        )


class Kda:
    """A KDA layer. The projections of its decay and its output gate have a head's width as their
    rank, unless they are `full_decay` or `full_gate`."""

    def __init__(
        self,
        scope: Scope,
        config: Fields,
        *,
        lower_bound: float | None,
        full_gate: bool = False,
        full_decay: bool = False,
        shape: KdaShape | None = None,
    ) -> None:
        (count, dim, taps), hidden = shape or KdaShape.read(config), config.count("hidden_size")
        heads = scope.ranks.share(count, "KDA heads")
        width, self._heads = heads * dim, heads.slice
        fulls = ("f", full_decay), ("g", full_gate)
        gates = [
            (f"{x}_proj", width) if full else (f"{x}_a_proj", Share.of(dim)) for x, full in fulls
        ]
        beta = "b_proj", heads.whole  # a share of it would leave the output's rows unaligned
        self._input = scope.joined(hidden, [*((f"{x}_proj", width) for x in "qkv"), *gates, beta])
        self._splits = [3 * width.count, *(rows.count for _, rows in gates), heads.whole]
        ups = [None if full else scope.plain_matrix(f"{x}_b_proj", width, dim) for x, full in fulls]
        low_rank = [up for up in ups if up is not None]
        both = torch.stack(low_rank) if len(low_rank) == 2 else None
        self._both_gates = None if both is None else scope.gemv(both)
        ups = list(both) if both is not None and self._both_gates else ups  # which share its memory
        project = Linear if self._both_gates else scope.dense
        self._decay_gate, self._output_gate = (up if up is None else project(up) for up in ups)
        convs = [
            scope.tensor(f"{x}_conv1d.weight", width, taps, dtype=torch.float32) for x in "qkv"
        ]
        decay = Decay(
            _a_log(scope, heads, may_be_padded=full_gate),
            scope.tensor("dt_bias", width, dtype=torch.float32).view(-1, dim),
            lower_bound,
        )
        norm, eps = scope.tensor("o_norm.weight", dim), config.number("rms_norm_eps")
        # transformers saves Ling's under the name that its MLA layers have.
        output = scope.joined(width, [(scope.spelling("o_proj", "dense"), hidden)])
        self._rule = DeltaRule(scope, heads, torch.cat(convs), decay, norm, eps, output)
        self.parts, self.rounding = self._rule.parts, self._input.rounding

    def __call__(self, x: Activations, step: Step) -> Tensor:
        projected = self._input(x)
        qkv, decay, gate, beta = projected.split(self._splits, 1)
        if self._both_gates and len(x) <= self._both_gates.most_tokens:
            latents = projected[:, qkv.shape[1] : -beta.shape[1]].unflatten(1, (2, -1))
            decay, gate = self._both_gates.run(latents).unbind(1)
        else:
            decay = self._decay_gate(decay) if self._decay_gate else decay
            gate = self._output_gate(gate) if self._output_gate else gate
        return self._rule(qkv, decay, gate, beta[:, self._heads], step)


def _a_log(scope: Scope, heads: Share, *, may_be_padded: bool) -> Tensor:
    """Kimi-K3 stores 128 values for its 96 heads; the first are the real ones."""
    if may_be_padded and scope.has("A_log"):
        heads = replace(heads, whole=max(heads.whole, prod(scope.shape_of("A_log"))))
    return scope.tensor("A_log", heads, dtype=torch.float32)
