from torch import Tensor

from disagg.models.scope import Scope


class RmsNorm:
    def __init__(self, scope: Scope, width: int, eps: float) -> None:
        self.weight, self.eps = scope.tensor("weight", width), eps
        self._kernels = scope.kernels

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self.weight, self.eps)
