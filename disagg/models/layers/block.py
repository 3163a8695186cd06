"""A layer of the model: attention, then a feed-forward, each inside a residual connection."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from disagg.cache.parts import CachePart
from disagg.models.fields import Fields
from disagg.models.layers.norm import RmsNorm
from disagg.models.scope import Scope
from disagg.models.step import Step
from disagg_kernels.hyper import Connection


class Attention(Protocol):
    parts: list[CachePart]

    def __call__(self, x: Tensor, step: Step) -> Tensor: ...


class Block:
    def __init__(
        self, scope: Scope, config: Fields, attention: Attention, mlp: Callable[[Tensor], Tensor]
    ) -> None:
        self.attention, self._mlp = attention, mlp
        self._attention_norm, self._mlp_norm = (
            RmsNorm(scope.at(name), config.count("hidden_size"), config.number("rms_norm_eps"))
            for name in ("input_layernorm", "post_attention_layernorm")
        )

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        x = x + self.attention(self._attention_norm(x), step)
        return x + self._mlp(self._mlp_norm(x))


class HyperBlock(Block):
    """Carries several residual streams, [T, streams, hidden]."""

    def __init__(
        self, scope: Scope, config: Fields, attention: Attention, mlp: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(scope, config, attention, mlp)
        streams = config.count("hc_mult")
        logits = streams * (streams + 2)
        self._kernels = scope.kernels
        self._around_attention, self._around_mlp = (
            Connection(
                scope.tensor(f"hc_{name}_fn", logits, streams * config.count("hidden_size")),
                scope.tensor(f"hc_{name}_base", logits, dtype=torch.float32),
                scope.tensor(f"hc_{name}_scale", 3, dtype=torch.float32),
                config.number("hc_eps"),
                config.count("hc_sinkhorn_iters"),
            )
            for name in ("attn", "ffn")
        )

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        read, write, eps = self._kernels.hyper_read, self._kernels.hyper_write, self._mlp_norm.eps
        normed, mixing = read(x, self._around_attention, self._attention_norm.weight, eps)
        x = write(x, self.attention(normed, step), mixing)
        normed, mixing = read(x, self._around_mlp, self._mlp_norm.weight, eps)
        return write(x, self._mlp(normed), mixing)
