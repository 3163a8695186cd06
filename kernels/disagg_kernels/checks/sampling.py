"""The probe of the sampler's kernel."""

import random

from torch import Tensor

from disagg_kernels.checks.draw import Draw
from disagg_kernels.operation import Form
from disagg_kernels.sampling import Rule, Rules


def pick_tokens(run: Form, draw: Draw, vocabulary: int) -> list[Tensor]:
    mask = random.Random(0).randbytes(vocabulary // 8 + 1)
    rules = [Rule(mask=mask), Rule(0.7, 0.05, 2**64 - 1, 9, mask), Rule(1.3, 0, 5), Rule()]
    rules += Rule(1, top_k=20, top_p=0.5), Rule(0.6, mask=mask, top_p=0.3)
    return [run(draw.fp32(len(rules), vocabulary), Rules.send(rules, vocabulary, draw.device))]
