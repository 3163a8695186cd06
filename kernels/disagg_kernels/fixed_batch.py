"""Batch metadata for CUDA graphs: at addresses that never change, and refilled for each step."""

from collections.abc import Sequence
from operator import is_

import numpy as np
import torch

from disagg_kernels.batch import PADDING, Batch, Sequences, Span, pack, upload

_REFILLED = "tokens", "slots", "has_state", "kept", "positions", "cache_rows"


class FixedPageTable:
    """A page table that stays on the device, so that a step sends only what has changed. A row's
    list of pages may grow from one update to the next, or be replaced, but not change otherwise."""

    def __init__(self, rows: int, pages: int, device: torch.device) -> None:
        self.tensor = torch.zeros(rows, pages, dtype=torch.int32, device=device)
        self._lists: list[Sequence[int]] = [()] * rows
        self._counts = [0] * rows

    def update(self, lists: Sequence[Sequence[int]]) -> None:
        """Sets the first rows."""
        counts, places = list(map(len, lists)), []
        values: list[Sequence[int] | np.ndarray] = []
        for row, same in enumerate(map(is_, lists, self._lists)):
            if same and counts[row] == self._counts[row]:
                continue
            first, end = self._counts[row] * same, max(counts[row], self._counts[row])
            start = row * self.tensor.shape[1]
            places.append(np.arange(start + first, start + end))
            values += lists[row][first:], np.zeros(end - counts[row], np.int32)
        self._lists[: len(lists)], self._counts[: len(lists)] = lists, counts
        if places:
            arrays = np.concatenate(places), np.concatenate(values)
            index, pages = upload(arrays, self.tensor.device)
            self.tensor.view(-1)[index] = pages


class FixedBatch:
    """`size` decoding requests with `length` tokens each. Its host copies describe only padding."""

    def __init__(self, table: FixedPageTable, size: int, page_size: int, length: int = 1) -> None:
        self._table, self._size, self._page_size, self._length = table, size, page_size, length
        self._padding, device = PADDING._replace(length=length), table.tensor.device
        arrays = self._arrays(np.zeros(0), [self._padding] * size)
        fields = dict(zip(_REFILLED, upload(arrays, device), strict=True))
        self.tokens = fields.pop("tokens")
        self._memory = self.tokens.new_empty(0).set_(self.tokens.untyped_storage())
        constant = np.arange(size + 1) * length, np.arange(size * length) // length
        fields["starts"], fields["owners"] = upload(constant, device)
        fields["page_table"] = table.tensor[:size]
        lengths, cached = (length,) * size, (PADDING.cached,) * size
        decode = Sequences(slice(0, size * length), lengths, cached, page_size, **fields)
        self.batch = Batch(decode.positions, decode.cache_rows, decode, prefill=None)

    def fill(self, tokens: np.ndarray, spans: Sequence[Span]) -> None:
        spans = [*spans, *[self._padding] * (self._size - len(spans))]
        packed, _ = pack(self._arrays(tokens, spans), self._memory.device)
        self._memory.copy_(packed, non_blocking=True)
        self._table.update([span.pages for span in spans])

    def _arrays(self, tokens: np.ndarray, spans: Sequence[Span]) -> list[np.ndarray]:
        size, length = self._page_size, self._length
        cached, _, pages, slots, _, kept = zip(*spans, strict=True)
        before = np.array(cached)[:, None]
        positions = (before + np.arange(length) * (before >= 0)).ravel()
        owners = pages if length == 1 else [own for own in pages for _ in range(length)]
        rows = [
            own[at // size] * size + at % size if at >= 0 else -1
            for own, at in zip(owners, positions.tolist(), strict=True)
        ]
        padded = np.zeros(len(rows), np.int32)
        padded[: len(tokens)] = tokens
        counts = np.array([length if count is None else count for count in kept])
        return [padded, np.array(slots), before[:, 0] > 0, counts, positions, np.array(rows)]
