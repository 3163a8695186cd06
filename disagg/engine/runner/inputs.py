"""Lays out a step's input tokens for the device."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.engine.plan import PENDING, Decodes, StepPlan
from disagg_kernels.batch import PADDING, Span


class Inputs(NamedTuple):
    """The tokens are those of the decoding works, any padding, and then the prefill chunks."""

    decodes: Decodes
    padding: int
    depth: int  # each decode's draft tokens
    numbers: np.ndarray  # [tokens] in the TokenTable
    ends: np.ndarray  # [works] past each one's last token
    rows: np.ndarray  # the tokens that are sampled after
    slots: np.ndarray  # of those
    only_decodes: bool  # and each of them samples

    @property
    def verified(self) -> int:
        """The decodes whose draft tokens are verified."""
        return sum(map(bool, self.decodes.draws)) if self.depth else 0


class TokenTable:
    """Token ids on the device, indexed by a step's inputs, so that a step can use tokens that the
    host has not read. It has every token id, each slot's latest token, and each slot's draft
    tokens. Slot -1 is padding's."""

    def __init__(self, vocab_size: int, slots: int, drafts: int, device: torch.device) -> None:
        self._first_latest, self._first_draft = vocab_size, vocab_size + slots + 1
        self._ids = torch.arange(self._first_draft + (slots + 1) * drafts, device=device)
        self._ids[vocab_size:] = 0
        self.latest = self._ids[vocab_size : self._first_draft]
        self.drafts = self._ids[self._first_draft :].view(slots + 1, drafts)
        self._pages: dict[int, tuple[Sequence[int], array[int]]] = {}

    def __getitem__(self, numbers: Tensor) -> Tensor:
        return self._ids.index_select(0, numbers)

    def lay_out(self, plan: StepPlan, padding: int = 0, depth: int = 0) -> Inputs:
        """Builds a step's inputs. Draft tokens follow their request's token."""
        decodes, width = Decodes.of(plan), 1 + depth
        count, drawn = len(decodes.slots), all(decodes.draws)
        tokens, slots = np.array(decodes.tokens, np.int32), np.array(decodes.slots, np.int32)
        numbers = np.where(tokens == PENDING, slots + self._first_latest, tokens)
        ends, rows = np.arange(width, count * width + 1, width), np.arange(count * width)
        if depth:
            firsts = slots.clip(0) * self.drafts.shape[1] + self._first_draft
            drafts = firsts[:, None] + np.arange(depth)
            for row, work in zip(drafts, plan, strict=False):
                if given := work.draft_tokens[:depth]:
                    row[: len(given)] = given
            numbers, slots = np.column_stack([numbers, drafts]).ravel(), slots.repeat(width)
        if not drawn:
            rows = rows[np.repeat(list(map(bool, decodes.draws)), width)]
            slots = slots[rows]
        if chunks := plan[count:]:
            parts = [numbers, np.zeros(width * padding, int), *(np.array(w.tokens) for w in chunks)]
            numbers, after = np.concatenate(parts), list(accumulate(map(len, parts)))[2:]
            drawing = [(end, w.slot) for w, end in zip(chunks, after, strict=True) if w.draw]
            ends = np.array(ends.tolist() + after)
            rows = np.array(rows.tolist() + [end - 1 for end, _ in drawing], int)
            slots = np.array(slots.tolist() + [slot for _, slot in drawing], int)
        elif padding:
            numbers = np.pad(numbers, (0, width * padding))
        return Inputs(decodes, padding, depth, numbers, ends, rows, slots, drawn and not chunks)

    def spans(self, plan: StepPlan, inputs: Inputs) -> list[Span]:
        """Each request's run of those tokens, for a step that is no graph."""
        count, width, kept = (
            len(inputs.decodes.slots),
            1 + inputs.depth,
            0 if inputs.depth else None,
        )
        packed = [(w, self._packed(w.pages, w.slot)) for w in plan]
        return [
            *(Span(w.cached, width, pages, w.slot, True, kept) for w, pages in packed[:count]),
            *[PADDING._replace(length=width)] * inputs.padding,
            *(Span(w.cached, len(w.tokens), pages, w.slot) for w, pages in packed[count:]),
        ]

    def _packed(self, pages: Sequence[int], slot: int) -> Sequence[int]:
        """The pages as an array, which NumPy copies at once. A request's list only grows, so only
        its new pages are converted."""
        if isinstance(pages, array):
            return pages
        known = self._pages.get(slot)
        if known is None or known[0] is not pages:
            known = self._pages[slot] = pages, array("i", pages)
        elif len(known[1]) < len(pages):
            known[1].extend(pages[len(known[1]) :])
        return known[1]
