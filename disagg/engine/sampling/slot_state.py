"""The sampler's state on the device: each slot's logit biases, stop tokens and token counts."""

import numpy as np
import torch
from torch import Tensor

from disagg.common.limits import MAX_BIASES
from disagg.engine.plan import Draw
from disagg.engine.request import LogitBias
from disagg_kernels.batch import pack
from disagg_kernels.sampling import IN_OUTPUT, IN_PROMPT, STOPS, Option, SlotTables

_MOST_BIASES = 2 * MAX_BIASES  # a chat's prompt may add some to the user's


class SlotState:
    """A slot's tables are written by the first draw of its request that needs them."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        shapes = (slots, vocab_size), (slots, _MOST_BIASES, 2)
        self.tables = SlotTables(
            *(torch.empty(s, dtype=torch.int32, device=device) for s in shapes)
        )
        # What each slot's tables were last written from.
        self._biases: dict[int, LogitBias] = {}
        self._stops: dict[int, np.ndarray | None] = {}

    def option(self, draw: Draw, slot: int) -> Option:
        """A draw's Option, once the tables have all that it refers to."""
        params = draw.sampling
        bias, stops = params.logit_bias, params.barred_stops
        bars_stops = stops is not None and draw.number < params.min_tokens
        if draw.history is not None or (bars_stops and self._stops.get(slot) is not stops):
            self._stops[slot] = stops
            _write(self.tables.marks[slot], self._marks(draw))
        if bias and self._biases.get(slot) is not bias:
            self._biases[slot] = bias
            entries = np.stack([bias.ids, bias.values.view(np.int32)], 1)
            _write(self.tables.biases[slot, : len(entries)], entries)
        penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        return Option(
            slot, len(bias.ids) if bias else 0, bars_stops, *penalties, draw.logprobs or 0
        )

    def _marks(self, draw: Draw) -> np.ndarray:
        history = np.array(() if draw.history is None else draw.history, np.int64)
        prompt, output = np.split(history, [max(len(history) - draw.number, 0)])
        marks = IN_OUTPUT * np.bincount(output, minlength=self.tables.marks.shape[1])
        marks[prompt] |= IN_PROMPT
        if draw.sampling.barred_stops is not None:
            marks[draw.sampling.barred_stops] |= STOPS
        return marks


def _write(target: Tensor, values: np.ndarray) -> None:
    staged, _ = pack([values], target.device)
    target.view(-1).copy_(staged[: values.size], non_blocking=True)
