"""RMSNorm, optionally fused with the residual addition before it."""

from torch import Tensor

from disagg.models.scope import Scope
from disagg_kernels.norm import rms_norm


class RmsNorm:
    def __init__(self, scope: Scope, width: int, eps: float, heads: int = 1) -> None:
        self.weight, self.eps = scope.tensor("weight", width), eps
        self._norm = scope.bind(rms_norm, heads=heads, width=width)

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """An `addend` is first added to x, in place."""
        return self._norm(x, self.weight, self.eps, addend)
