"""Token sampling in plain PyTorch."""

import torch
from torch import Tensor

from disagg_kernels.sampling import BARRED, IN_OUTPUT, STOPS, Rules, SlotTables
from disagg_kernels.sampling.noise import gumbel_noise


def adjust_logits(logits: Tensor, options: Tensor, tables: SlotTables) -> Tensor:
    scores, penalised = logits.clone(), _penalised(options).tolist()
    for row, (slot, count, bars_stops) in enumerate(options[:, :3].tolist()):
        ids, biases = tables.biases[slot, :count].unbind(1)
        own, marks = scores[row], tables.marks[slot]
        own[ids] += biases.view(torch.float32)
        if bars_stops:
            own.masked_fill_(marks & STOPS > 0, BARRED)
        if penalised[row]:
            repetition, presence, frequency = options[row, 3:6].view(torch.float32)
            discouraged = torch.where(own > 0, own / repetition, own * repetition)
            own, counts = torch.where(marks & ~STOPS > 0, discouraged, own), marks // IN_OUTPUT
            # An extreme repetition penalty must not overflow into a tie with masked tokens.
            own = own - presence * (counts > 0) - frequency * counts
            scores[row] = own.clamp(BARRED, -BARRED)
    return scores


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


def record_tokens(logits: Tensor, ids: Tensor, options: Tensor, marks: Tensor, most: int) -> Tensor:
    penalised = _penalised(options)
    marks[options[penalised, 0], ids[penalised]] += IN_OUTPUT
    logprobs = logits.log_softmax(1)
    logprobs[~logits.sum(1).isfinite()] = torch.nan
    listed = torch.cat([ids[:, None], logits.topk(most).indices], 1)
    return torch.stack([listed.T.int(), logprobs.gather(1, listed).T.view(torch.int32)], 2)


def _penalised(options: Tensor) -> Tensor:
    repetition, presence, frequency = options[:, 3:6].view(torch.float32).unbind(1)
    return (repetition != 1) | (presence != 0) | (frequency != 0)


def accept_drafts(given: Tensor, drawn: Tensor, options: Tensor, kept: Tensor) -> None:
    ids, logprobs = drawn.view(*given.shape, 2).unbind(2)
    usable = logprobs.view(torch.float32).isfinite() & (options[:, 7] == 0).view(given.shape)
    right = (ids[:, :-1] == given[:, 1:]) & usable[:, 1:]
    kept.copy_(1 + right.cumprod(1).sum(1))
