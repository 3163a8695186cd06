"""Attention residuals in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def depth_read(
    x: Tensor,
    addend: Tensor | None,
    bank: Tensor,
    banked: int,
    query: Tensor,
    norm_weight: Tensor | None,
    eps: float,
) -> Tensor:
    if addend is not None:
        x.add_(addend)
    candidates = torch.cat([bank[:banked], x[None]]).float()
    logits = F.rms_norm(candidates, query.shape, eps=eps) @ query
    mixture = (candidates * logits.softmax(0)[..., None]).sum(0)
    if norm_weight is not None:
        mixture = F.rms_norm(mixture, query.shape, norm_weight.float(), eps)
    return mixture.to(x.dtype)
