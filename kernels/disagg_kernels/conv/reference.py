import torch
import torch.nn.functional as F
from torch import Tensor

from disagg_kernels.batch import Sequences


def conv(x: Tensor, weight: Tensor, history: Tensor, sequences: Sequences) -> Tensor:
    out = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    slots, kept = sequences.slots.tolist(), sequences.kept.tolist()
    for n, tokens in sequences.spans():
        if slots[n] < 0:
            continue
        past = history[slots[n]]
        inputs = torch.cat([past if sequences.cached[n] else torch.zeros_like(past), x[tokens]])
        windows = inputs.float().unfold(0, len(weight), 1)  # [length, C, taps]
        out[tokens] = F.silu((windows * weight.T).sum(-1))
        past.copy_(inputs[kept[n] : kept[n] + len(past)])
    return out
