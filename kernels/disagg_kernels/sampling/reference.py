"""Token sampling in plain PyTorch."""

import torch
from torch import Tensor

from disagg_kernels.sampling import Rules
from disagg_kernels.sampling.noise import gumbel_noise


def pick_tokens(scores: Tensor, rules: Rules) -> Tensor:
    scores = rules.masked(scores)
    picked, random = scores.argmax(1), rules.settings[:, 0].nonzero()[:, 0]
    if len(random):
        scores, records = scores[random], rules.records[random]
        temperature, floor, top_p = rules.settings[random].split(1, 1)
        scaled = (scores - scores.amax(1, keepdim=True)) / temperature
        ids = torch.arange(scores.shape[1], device=scores.device)
        noise = gumbel_noise(records[:, :2].view(torch.int64), records[:, 2:3].long(), ids)
        too_low, top_k = scaled < floor, records[:, 3:4]
        if (cut := ((top_k > 0) | (top_p < 1))[:, 0]).any():
            least = _least_kept(scores[cut], temperature[cut], top_k[cut], top_p[cut])
            too_low[cut] |= scores[cut] < least
        picked[random] = (scaled + noise).masked_fill_(too_low, -torch.inf).argmax(1)
    return picked


def _least_kept(scores: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The score of each row's last token within its top-k and top-p."""
    limits = top_k.where(top_k > 0, scores.shape[1])
    ranked = scores.topk(int(limits.max())).values
    within = torch.arange(ranked.shape[1], device=scores.device) < limits
    scaled = (ranked - ranked[:, :1]) / temperature
    shares = scaled.masked_fill_(~within, -torch.inf).softmax(1)
    within &= (shares.cumsum(1) - shares < top_p) | (top_p >= 1)
    return ranked.gather(1, (within.sum(1, keepdim=True) - 1).clamp_min(0))
