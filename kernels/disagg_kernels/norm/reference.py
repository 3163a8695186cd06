"""RMSNorm in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float, addend: Tensor | None) -> Tensor:
    return F.rms_norm(x if addend is None else x.add_(addend), weight.shape, weight, eps)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed = F.rms_norm(x.float(), weight.shape, weight.float(), eps)
    return x.copy_(normed * gate.float().sigmoid())
