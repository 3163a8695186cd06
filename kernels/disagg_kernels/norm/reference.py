import torch.nn.functional as F
from torch import Tensor


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed = F.rms_norm(x.float(), weight.shape, weight.float(), eps)
    return x.copy_(normed * gate.float().sigmoid())
