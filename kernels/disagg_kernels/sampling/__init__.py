"""Token sampling: logit bias and penalties; a grammar bitmask, temperature, top-k, top-p, min-p and
a Gumbel-max draw; log-probabilities; and the acceptance of draft tokens.

All that differs between requests is in tensors, so a CUDA graph can hold every operation.
"""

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

_OPTION = np.dtype("i4, i4, i4, f4, f4, f4, i4, i4")

# A token's mark says whether the prompt has it, whether it is a stop, and its count in the output.
IN_PROMPT, STOPS, IN_OUTPUT = 1, 2, 4
# The score of a stop token too early in a reply. It is finite, as a grammar may allow nothing else.
BARRED = -1e30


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
        return cls(*upload(cls.pack(rules, vocabulary), device))

    @staticmethod
    def pack(rules: Sequence[Rule], vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
        """The records and the masks, on the host."""
        words, masks, records = -(-vocabulary // 32), list[bytes](), []
        for temperature, min_p, seed, number, mask, top_k, top_p in rules:
            place = -1 if mask is None else len(masks)
            settings = temperature, log(min_p) if min_p else -inf, top_p
            records.append((seed, number, top_k if top_k < vocabulary else 0, settings, place))
            if mask is not None:
                masks.append(mask[: 4 * words].ljust(4 * words, b"\0"))
        bits = np.frombuffer(b"".join(masks), np.int32).reshape(-1, words)
        return np.array(records, _RECORD).view(np.int32).reshape(-1, 8), bits

    @property
    def settings(self) -> Tensor:
        """[rows, 3] temperature, log of min-p, and top-p."""
        return self.records[:, 4:7].view(torch.float32)

    def ahead(self, tokens: Tensor) -> "Rules":
        """Those of each row's draw so many output tokens later."""
        records = self.records.clone()
        records[:, 2].add_(tokens)
        return self._replace(records=records)

    def copy_unmasked(self, records: Tensor) -> None:
        """Gives the first rows these records, all but their masks."""
        self.records[: len(records), :7] = records[:, :7]

    def masked(self, scores: Tensor) -> Tensor:
        """The scores, with -inf for each token that is barred."""
        places = self.records[:, 7:]
        if not len(self.masks):
            return scores
        words = torch.where(places < 0, -1, self.masks[places[:, 0]])
        bits = torch.arange(32, dtype=torch.int32, device=scores.device)
        barred = (words[..., None] >> bits & 1 == 0).flatten(1)
        return scores.masked_fill(barred[:, : scores.shape[1]], -torch.inf)


class Option(NamedTuple):
    """What one row needs before and after its draw. On the device it is 8 of int32, in order."""

    slot: int = 0  # its row of the SlotTables
    biases: int = 0  # how many of that slot's apply
    bars_stops: bool = False
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    alternatives: int = 0  # top log-probabilities
    unread: bool = False  # nobody reads its token, so no draft token is accepted into it

    @staticmethod
    def pack(options: Sequence["Option"]) -> np.ndarray:
        return np.array(options, _OPTION).view(np.int32).reshape(-1, 8)


class SlotTables(NamedTuple):
    """What the sampler keeps of each slot's request. A row reads only what its Option needs."""

    marks: Tensor  # [slots, vocabulary] int32
    biases: Tensor  # [slots, most, 2] int32: a token, none twice, and its bias as fp32


@operation(triton="triton_penalties")
def adjust_logits(form: Form, logits: Tensor, options: Tensor, tables: SlotTables) -> Tensor:
    """fp32 scores [rows, vocabulary]: the logits with their biases, and then their penalties."""
    _require_rows(logits, options, tables.marks)
    require_dense("biases", tables.biases, *tables.biases.shape[:2], 2)
    return form(logits, options, tables)


@operation(triton="triton")
def pick_tokens(form: Form, scores: Tensor, rules: Rules) -> Tensor:
    """int64 [rows] from fp32 scores [rows, vocabulary]. Whatever they hold, each is a token id."""
    rows, vocabulary = scores.shape
    require(scores.dtype == torch.float32, "scores must be float32")
    require_shape("scores", scores, rows, vocabulary)
    require_dense("records", rules.records, rows, 8)
    require_dense("masks", rules.masks, len(rules.masks), -(-vocabulary // 32))
    return form(scores, rules)


@operation(triton="triton_logprobs")
def record_tokens(
    form: Form, logits: Tensor, ids: Tensor, options: Tensor, marks: Tensor, most: int
) -> Tensor:
    """int32 [1 + most, rows, 2], of a token and its log-probability as fp32: each row's drawn one,
    and then its alternatives, the best first. The rest is undefined. A row with a logit that is not
    finite gets NaN. In a row with penalties, the drawn token is counted in `marks`."""
    _require_rows(logits, options, marks)
    require_dense("ids", ids, len(logits))
    require(most <= logits.shape[1], "there are more alternatives than tokens")
    return form(logits, ids, options, marks, most)


@operation(triton="triton_drafts")
def accept_drafts(form: Form, given: Tensor, drawn: Tensor, options: Tensor, kept: Tensor) -> None:
    """Sets `kept` [requests] to one more than each request's accepted draft tokens.

    `given` [requests, 1 + drafts] are the tokens that were verified, and `drawn` [rows, 2] is what
    `record_tokens` gave for them. A draft token is accepted if all before it were, if the row
    before drew it, and if its own row is finite and will be read.
    """
    require_dense("given", given, len(kept), given.shape[1])
    require_dense("drawn", drawn, given.numel(), 2)
    require_dense("options", options, given.numel(), 8)
    form(given, drawn, options, kept)


def _require_rows(logits: Tensor, options: Tensor, marks: Tensor) -> None:
    require(logits.dtype == torch.float32, "logits must be float32")
    require_dense("logits", logits, len(options), marks.shape[1])
    require_dense("options", options, len(logits), 8)
    require_dense("marks", marks, len(marks), logits.shape[1])
