"""Token sampling in plain PyTorch."""

import torch
from torch import Tensor

from disagg_kernels.sampling import Rules
from disagg_kernels.sampling.noise import gumbel_noise


def pick_tokens(scores: Tensor, rules: Rules) -> Tensor:
    scores = rules.masked(scores)
    picked, random = scores.argmax(1), rules.settings[:, 0].nonzero()[:, 0]
    if len(random):
        scores, keys = scores[random], rules.records[random, :4].view(torch.int64)
        temperature, floor, least = rules.settings[random].split(1, 1)
        scaled = (scores - scores.amax(1, keepdim=True)) / temperature
        ids = torch.arange(scores.shape[1], device=scores.device)
        noisy = scaled + gumbel_noise(keys[:, :1], keys[:, 1:], ids)
        too_low = (scaled < floor) | (scores < least)
        picked[random] = noisy.masked_fill_(too_low, -torch.inf).argmax(1)
    return picked
