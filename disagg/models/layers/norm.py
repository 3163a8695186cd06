"""RMSNorm, optionally fused with the residual addition before it."""

import torch
from torch import Tensor

from disagg.models.scope import Scope
from disagg_kernels.norm import rms_norm
from disagg_kernels.rounding import Activations, plain


class RmsNorm:
    def __init__(
        self, scope: Scope, width: int, eps: float, heads: int = 1, rounding: int | None = None
    ) -> None:
        """`rounding` is that of the projection that follows."""
        self.eps, self.rounding = eps, rounding
        if scope.zero_centred:  # 16 bits would lose most of a small weight beside the 1
            self.weight = scope.tensor("weight", width, dtype=torch.float32).add_(1)
        else:
            self.weight = scope.tensor("weight", width)
        traits = dict(heads=heads, width=width, fp32_weight=scope.zero_centred or None)
        self._norm = scope.bind(rms_norm, rounding=rounding, **traits)

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """An `addend` is first added to x, in place."""
        return plain(self._norm(x, self.weight, self.eps, addend))

    def for_projection(self, x: Tensor, addend: Tensor | None = None) -> Activations:
        return self._norm(x, self.weight, self.eps, addend, self.rounding)
