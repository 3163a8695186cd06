"""Lays out a step's input tokens for the device."""

from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.engine.plan import PENDING, StepPlan
from disagg_kernels.batch import Span


class Inputs(NamedTuple):
    spans: list[Span]
    numbers: np.ndarray  # [tokens] in the TokenTable
    ends: np.ndarray  # [spans] past each one's last token
    rows: np.ndarray  # the tokens that are sampled after
    slots: np.ndarray  # of those

    @property
    def only_decodes(self) -> bool:
        return self.spans[-1].decoding and len(self.rows) == len(self.numbers)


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

    def __getitem__(self, numbers: Tensor) -> Tensor:
        return self._ids.index_select(0, numbers)

    def lay_out(self, plan: StepPlan) -> Inputs:
        """Builds a step's inputs. Draft tokens follow their request's token."""
        depth = self.depth
        spans = [Span(w.cached, len(w.tokens), w.pages, w.slot, w.decoding) for w in plan]
        runs = [work.tokens for work in plan]
        for n, span in enumerate(spans if depth else ()):
            if span.decoding:
                first = self._first_draft + max(span.slot, 0) * depth
                runs[n] = [*runs[n], *range(first, first + depth)]
                spans[n] = span._replace(length=1 + depth, kept=0)
        numbers = np.fromiter(chain.from_iterable(runs), np.int32)
        slots, ends = np.array([s.slot for s in spans]), np.cumsum([s.length for s in spans])
        pending = numbers[ends - 1] == PENDING
        numbers[ends[pending] - 1] = self._first_latest + slots[pending]
        drawing = np.array([work.draw is not None for work in plan])
        rows, slots = ends[drawing] - 1, slots[drawing]
        if depth and (decoding := sum(span.decoding for span in spans)):
            rows = np.concatenate([np.arange(ends[decoding - 1]), rows[decoding:]])
            slots = np.concatenate([slots[:decoding].repeat(1 + depth), slots[decoding:]])
        return Inputs(spans, numbers, ends, rows, slots)
