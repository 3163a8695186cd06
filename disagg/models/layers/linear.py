import torch
import torch.nn.functional as F
from torch import Tensor

# Smaller weights stay in the processor's cache, where repacking gains nothing.
_PACK_FROM_VALUES = 1 << 16


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        # On a CPU, oneDNN's blocked layout multiplies a few rows about twice as fast.
        self._packed = (
            weight.is_cpu
            and weight.dtype == torch.float32
            and weight.numel() >= _PACK_FROM_VALUES
            and torch.backends.mkldnn.is_available()
        )
        self._weight = (
            torch.ops.mkldnn._reorder_linear_weight(weight, 16) if self._packed else weight
        )
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if self._packed:
            return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return F.linear(x, self._weight, self._bias)

    def to_float32(self, x: Tensor) -> Tensor:
        """The product without rounding it to 16 bits, where the device can do that."""
        if x.is_cuda and x.dtype != torch.float32 and self._bias is None:
            return torch.mm(x, self._weight.T, out_dtype=torch.float32)
        return self(x).float()
