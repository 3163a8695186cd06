"""Causal convolution in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg_kernels.batch import Sequences


def conv(x: Tensor, weight: Tensor, history: Tensor, sequences: Sequences) -> Tensor:
    out = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    slots = sequences.slots.tolist()
    for n, tokens in sequences.spans():
        if slots[n] < 0:
            continue
        ring, cached, size = history[slots[n]], sequences.cached[n], len(weight) - 1
        inputs = torch.cat([ring.roll(-cached, 0), x[tokens]])
        inputs[: max(size - cached, 0)] = 0
        windows = inputs.float().unfold(0, len(weight), 1)  # [length, C, taps]
        out[tokens] = F.silu((windows * weight.T).sum(-1))
        ring.copy_(inputs[-size:].roll(cached + len(windows), 0))
    return out
