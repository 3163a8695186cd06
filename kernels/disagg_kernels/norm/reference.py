"""RMSNorm in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float, addend: Tensor | None) -> Tensor:
    total = x if addend is None else x.add_(addend)
    return F.rms_norm(total.to(weight.dtype), weight.shape, weight, eps).to(x.dtype)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool = False) -> Tensor:
    normed = F.rms_norm(x.float(), weight.shape, weight.float(), eps)
    return x.copy_(normed * (F.silu if silu else torch.sigmoid)(gate.float()))
