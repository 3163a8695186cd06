"""The probes of the sampler's kernels."""

import random

import torch
from torch import Tensor

from disagg_kernels.batch import upload
from disagg_kernels.checks.draw import Draw
from disagg_kernels.operation import Form
from disagg_kernels.sampling import Option, Rule, Rules, SlotTables

_BIASES, _ALTERNATIVES = 7, 5
_OPTIONS = [
    Option(alternatives=_ALTERNATIVES),
    Option(2, _BIASES, repetition=1.3, presence=0.4, frequency=-0.2, alternatives=_ALTERNATIVES),
    Option(0, 3, alternatives=_ALTERNATIVES),
    Option(1, bars_stops=True, frequency=0.7),
]


def adjust_logits(run: Form, draw: Draw, vocabulary: int) -> list[Tensor]:
    (options,), marks = upload([Option.pack(_OPTIONS)], draw.device), _marks(draw, vocabulary)
    ids = torch.linspace(0, vocabulary - 1, _BIASES, device=draw.device).int().expand(3, -1)
    biases = torch.stack([ids, draw.fp32(3, _BIASES).view(torch.int32)], 2)
    scores = run(draw.fp32(len(options), vocabulary), options, SlotTables(marks, biases))
    return [scores.clamp_min(-100)]  # or the barred would hide every other error


def pick_tokens(run: Form, draw: Draw, vocabulary: int) -> list[Tensor]:
    mask = random.Random(0).randbytes(vocabulary // 8 + 1)
    rules = [Rule(mask=mask), Rule(0.7, 0.05, 2**64 - 1, 9, mask), Rule(1.3, 0, 5), Rule()]
    rules += Rule(1, top_k=20, top_p=0.5), Rule(0.6, mask=mask, top_p=0.3)
    return [run(draw.fp32(len(rules), vocabulary), Rules.send(rules, vocabulary, draw.device))]


def record_tokens(run: Form, draw: Draw, vocabulary: int) -> list[Tensor]:
    (options,), marks = upload([Option.pack(_OPTIONS)], draw.device), _marks(draw, vocabulary)
    ids = draw.integers(0, vocabulary - 1, len(options)).long()
    table = run(draw.fp32(len(options), vocabulary), ids, options, marks, _ALTERNATIVES)
    listed, logprobs = torch.cat([table[0], table[1:, :3].flatten(0, 1)]).unbind(1)
    return [listed, logprobs.view(torch.float32), marks]


def accept_drafts(run: Form, draw: Draw) -> list[Tensor]:
    requests, width = 40, 4
    given, ids = (draw.integers(0, 7, requests, width).clamp_max(1) for _ in range(2))
    drawn = torch.stack([ids.flatten(), draw.fp32(ids.numel()).view(torch.int32)], 1)
    unread = [Option(unread=row % 7 == 0) for row in range(len(drawn))]
    kept = given.new_zeros(requests)
    run(given.long(), drawn, *upload([Option.pack(unread)], draw.device), kept)
    return [kept]


def _marks(draw: Draw, vocabulary: int) -> Tensor:
    return draw.integers(-15, 15, 3, vocabulary).clamp_min(0)
