import torch.nn.functional as F
from torch import Tensor

from disagg.models.scope import Scope


class RmsNorm:
    def __init__(self, scope: Scope, width: int, eps: float) -> None:
        self.weight, self.eps = scope.tensor("weight", width), eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)
