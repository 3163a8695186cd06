"""Lays out a step's input tokens for the device."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.engine.plan import PENDING, StepPlan
from disagg_kernels.batch import PADDING, Span


class Inputs(NamedTuple):
    spans: list[Span]  # the decoding works, any padding, and then the prefill chunks
    numbers: np.ndarray  # [tokens] in the TokenTable
    ends: np.ndarray  # [works] past each one's last token
    rows: np.ndarray  # the tokens that are sampled after
    slots: np.ndarray  # of those
    only_decodes: bool  # and each of them samples


class TokenTable:
    """Token ids on the device, indexed by a step's inputs, so that a step can use tokens that the
    host has not read. It has every token id, each slot's latest token, and each slot's draft
    tokens."""

    def __init__(self, vocab_size: int, slots: int, drafts: int, device: torch.device) -> None:
        self.depth, self._first_latest, self._first_draft = drafts, vocab_size, vocab_size + slots
        self._ids = torch.arange(self._first_draft + (slots + 1) * drafts, device=device)
        self._ids[vocab_size:] = 0
        self.latest = self._ids[vocab_size : self._first_draft]
        self.drafts = self._ids[self._first_draft :].view(slots + 1, drafts)  # the last: padding's
        self._pages: dict[int, tuple[Sequence[int], array[int]]] = {}

    def __getitem__(self, numbers: Tensor) -> Tensor:
        return self._ids.index_select(0, numbers)

    def lay_out(self, plan: StepPlan, padding: int = 0) -> Inputs:
        """Builds a step's inputs. Draft tokens follow their request's token."""
        depth, width, kept = self.depth, 1 + self.depth, 0 if self.depth else None
        decodes, pack, latest = [w for w in plan if w.decoding], self._packed, self._first_latest
        spans = [Span(w.cached, width, pack(w.pages, w.slot), w.slot, True, kept) for w in decodes]
        numbers = [latest + w.slot if w.tokens[0] == PENDING else w.tokens[0] for w in decodes]
        if depth:
            firsts = (self._first_draft + max(w.slot, 0) * depth for w in decodes)
            pairs = zip(numbers, firsts, strict=True)
            numbers = [n for token, first in pairs for n in (token, *range(first, first + depth))]
        ends = list(range(width, len(numbers) + 1, width))
        rows = [row for row in range(len(numbers)) if decodes[row // width].draw]
        slots = [decodes[row // width].slot for row in rows]
        spans += [PADDING._replace(length=width)] * padding
        numbers += [0] * (width * padding)
        for w in plan[len(decodes) :]:
            spans.append(Span(w.cached, len(w.tokens), self._packed(w.pages, w.slot), w.slot))
            numbers += w.tokens
            ends.append(len(numbers))
            if w.draw:
                rows.append(len(numbers) - 1)
                slots.append(w.slot)
        only_decodes = len(decodes) == len(plan) and len(rows) == len(plan) * width
        arrays = (np.array(values, np.int32) for values in (numbers, ends, rows, slots))
        return Inputs(spans, next(arrays), next(arrays), next(arrays), next(arrays), only_decodes)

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
