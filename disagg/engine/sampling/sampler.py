"""The sampler: turns a step's draws into the kernels' settings, and their output into tokens."""

from collections.abc import Sequence
from math import isfinite
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.common.limits import MAX_LOGPROBS
from disagg.engine.plan import UNREAD, Draw
from disagg.engine.request import Token
from disagg.engine.sampling.slot_state import SlotState
from disagg.models.sampling import SamplingKernels
from disagg_kernels.batch import pack, upload
from disagg_kernels.sampling import Option, Rule, Rules

_GREEDY_BELOW = 1e-6
_PLAIN, _UNREAD = Option.pack([Option(), Option(unread=True)])


class Settings(NamedTuple):
    """Those of a step's rows, on the device."""

    rules: Rules
    options: Tensor
    alternatives: int  # the most that a row may want
    adjusts: bool = True  # whether one may have biases or penalties


class HostSamples(NamedTuple):
    """A step's tokens on their way to the host. They may be read once the device has got there."""

    table: Tensor
    draws: Sequence[Draw]

    def read(self) -> list[Token | None]:
        """The token of each row, or None if its logits were not finite."""
        table = self.table.numpy()
        ids, logprobs, tokens = table[..., 0], table.view(np.float32)[..., 1], list[Token | None]()
        drawn = zip(self.draws, ids[0].tolist(), logprobs[0].tolist(), strict=False)
        for row, (draw, token, logprob) in enumerate(drawn):
            if not isfinite(logprob):
                tokens.append(None)
            elif (n := draw.logprobs) is None:
                tokens.append(Token(token))
            else:
                top = (tuple(column[1 : 1 + n, row].tolist()) for column in (ids, logprobs))
                tokens.append(Token(token, logprob, next(top), next(top)))
        return tokens


class Samples(NamedTuple):
    """Sampled tokens, with the model's own log-probabilities before any sampling parameter."""

    ids: Tensor  # [rows]
    table: Tensor  # of `record_tokens`
    settings: Settings

    def to_host(self, draws: Sequence[Draw]) -> HostSamples:
        wanted = self.table[: 1 + _most_alternatives(draws)]
        return HostSamples(wanted.to("cpu", non_blocking=True, copy=True), draws)


class Sampler:
    def __init__(
        self, slots: int, vocab_size: int, device: torch.device, kernels: SamplingKernels
    ) -> None:
        self._vocab_size, self._device, self._kernels = vocab_size, device, kernels
        self._state = SlotState(slots, vocab_size, device)
        self._greedy, self._no_masks = Rules.pack([Rule()], vocab_size)
        # For CUDA graphs, by their number of rows: the records on the device, and on the host.
        self._fixed: dict[int, tuple[Tensor, np.ndarray]] = {}

    def sample(self, logits: Tensor, draws: Sequence[Draw], slots: Sequence[int]) -> Samples:
        """Samples from each row of fp32 `logits` [rows, vocabulary], which it does not change."""
        records, masks = self._describe(draws, slots, len(draws))
        adjusts = bool((records[1, :, 1:6] != _PLAIN[1:6]).any())
        (rules, options), bits = upload([records, masks], self._device)
        most = min(_most_alternatives(draws), self._vocab_size)
        return self.launch(logits, Settings(Rules(rules, bits), options, most, adjusts))

    def launch(self, logits: Tensor, settings: Settings) -> Samples:
        """The kernels alone, which a CUDA graph can hold."""
        (rules, options, most, adjusts), kernels, tables = (
            settings,
            self._kernels,
            self._state.tables,
        )
        logits = logits.contiguous()
        scores = kernels.adjust_logits(logits, options, tables) if adjusts else logits
        ids = kernels.pick_tokens(scores, rules)
        return Samples(
            ids, kernels.record_tokens(logits, ids, options, tables.marks, most), settings
        )

    def fixed(self, rows: int) -> Settings:
        """Settings for a CUDA graph, at addresses that never change. They have no masks."""
        if rows not in self._fixed:
            records, _ = self._describe((), (), rows)
            self._fixed[rows] = torch.tensor(records, device=self._device), records
        rules, options = self._fixed[rows][0]
        masks = rules.new_empty(self._no_masks.shape)
        return Settings(Rules(rules, masks), options, min(MAX_LOGPROBS, self._vocab_size))

    def fill(self, rows: int, draws: Sequence[Draw], slots: Sequence[int]) -> None:
        """Gives the first of those rows their draws. One greedy step after another sends none."""
        (memory, last), (records, _) = self._fixed[rows], self._describe(draws, slots, rows)
        if not np.array_equal(records, last):
            self._fixed[rows] = memory, records
            memory.view(-1).copy_(pack([records], self._device)[0], non_blocking=True)

    def _describe(
        self, draws: Sequence[Draw], slots: Sequence[int], rows: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rules and the options [2, rows, 8], padded with greedy rows; and the masks."""
        records, masks = np.empty((2, rows, 8), np.int32), self._no_masks
        records[0], records[1] = self._greedy, _PLAIN
        if any(d.mask is not None or d.sampling.temperature >= _GREEDY_BELOW for d in draws):
            rules = list(map(_rule_of, draws))
            records[0, : len(draws)], masks = Rules.pack(rules, self._vocab_size)
        special = [row for row, d in enumerate(draws) if d.logprobs or d.sampling.adjusted]
        if special:
            options = [self._state.option(draws[row], slots[row]) for row in special]
            records[1, special] = Option.pack(options)
        if unread := [row for row, draw in enumerate(draws) if draw is UNREAD]:
            records[1, unread] = _UNREAD
        return records, masks


def _rule_of(draw: Draw) -> Rule:
    params, number, _, _, mask = draw
    temperature = params.temperature * (params.temperature >= _GREEDY_BELOW)
    return Rule(temperature, params.min_p, params.seed, number, mask, params.top_k, params.top_p)


def _most_alternatives(draws: Sequence[Draw]) -> int:
    return max([draw.logprobs or 0 for draw in draws], default=0)
