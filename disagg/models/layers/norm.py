"""RMSNorm, optionally fused with the residual addition before it."""

from torch import Tensor

from disagg.models.scope import Scope
from disagg_kernels.norm import rms_norm
from disagg_kernels.rounding import Activations, plain


class RmsNorm:
    def __init__(
        self, scope: Scope, width: int, eps: float, heads: int = 1, rounding: int | None = None
    ) -> None:
        """`rounding` is that of the projection that follows."""
        self.weight, self.eps, self.rounding = scope.tensor("weight", width), eps, rounding
        self._norm = scope.bind(rms_norm, heads=heads, width=width, rounding=rounding)

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """An `addend` is first added to x, in place."""
        return plain(self._norm(x, self.weight, self.eps, addend))

    def for_projection(self, x: Tensor, addend: Tensor | None = None) -> Activations:
        return self._norm(x, self.weight, self.eps, addend, self.rounding)
