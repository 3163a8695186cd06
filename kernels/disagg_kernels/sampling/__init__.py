"""Token sampling: grammar bitmask, temperature, top-k, top-p, min-p and a Gumbel-max draw."""

from collections.abc import Sequence
from math import inf, log
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg_kernels.batch import upload
from disagg_kernels.operation import Form, operation, require, require_dense, require_shape

# As the kernel reads it. `mask` is a row of the masks, or -1.
_RECORD = np.dtype(
    [("seed", "u8"), ("number", "i4"), ("top_k", "i4"), ("settings", "f4", 3), ("mask", "i4")]
)


class Rule(NamedTuple):
    """Sampling settings of one row.

    At a temperature of 0 it takes its best allowed token, the lowest of equals. Top-p counts within
    the top-k. Both keep every token that ties with their last.
    """

    temperature: float = 0.0
    min_p: float = 0.0
    seed: int = 0
    number: int = 0
    mask: bytes | None = None  # bit i % 8 of byte i // 8 allows token i
    top_k: int = 0
    top_p: float = 1.0


class Rules(NamedTuple):
    """The sampling settings of a batch, on the device as int32."""

    records: Tensor  # [rows, 8]
    masks: Tensor  # [masked rows, vocabulary / 32]

    @classmethod
    def send(cls, rules: Sequence[Rule], vocabulary: int, device: torch.device) -> "Rules":
        words, masks, records = -(-vocabulary // 32), list[bytes](), []
        for temperature, min_p, seed, number, mask, top_k, top_p in rules:
            place = -1 if mask is None else len(masks)
            settings = temperature, log(min_p) if min_p else -inf, top_p
            records.append((seed, number, top_k if top_k < vocabulary else 0, settings, place))
            if mask is not None:
                masks.append(mask[: 4 * words].ljust(4 * words, b"\0"))
        bits = np.frombuffer(b"".join(masks), np.int32).reshape(-1, words)
        return cls(
            *upload([np.array(records, _RECORD).view(np.int32).reshape(-1, 8), bits], device)
        )

    @property
    def settings(self) -> Tensor:
        """[rows, 3] temperature, log of min-p, and top-p."""
        return self.records[:, 4:7].view(torch.float32)

    def ahead(self, tokens: Tensor | int) -> "Rules":
        """Moves each row on by so many output tokens, in place."""
        self.records[:, 2].add_(tokens)
        return self

    def masked(self, scores: Tensor) -> Tensor:
        """The scores, with -inf for each token that is barred."""
        places = self.records[:, 7:]
        if not len(self.masks):
            return scores
        words = torch.where(places < 0, -1, self.masks[places[:, 0]])
        bits = torch.arange(32, dtype=torch.int32, device=scores.device)
        barred = (words[..., None] >> bits & 1 == 0).flatten(1)
        return scores.masked_fill(barred[:, : scores.shape[1]], -torch.inf)


@operation(triton="triton")
def pick_tokens(form: Form, scores: Tensor, rules: Rules) -> Tensor:
    """int64 [rows] from fp32 scores [rows, vocabulary]. Whatever they hold, each is a token id."""
    rows, vocabulary = scores.shape
    require(scores.dtype == torch.float32, "scores must be float32")
    require_shape("scores", scores, rows, vocabulary)
    require_dense("records", rules.records, rows, 8)
    require_dense("masks", rules.masks, len(rules.masks), -(-vocabulary // 32))
    return form(scores, rules)
