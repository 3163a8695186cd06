"""Batch metadata for CUDA graphs: at addresses that never change, and refilled for each step."""

from collections.abc import Sequence
from itertools import compress
from operator import is_not, itemgetter, ne, or_

import numpy as np
import torch

from disagg_kernels.batch import PADDING, Batch, Sequences, upload

# The rows of a FixedBatch's inputs. The first three have a value for each token.
_FIELDS = (
    "tokens", "positions", "cache_rows", "slots", "has_state", "kept", "table_rows", "places",
    "pages",
)  # fmt: skip
_FIRST_OF_REQUESTS = 3


class FixedPageTable:
    """Each slot's pages, on the host and on the device, so that a step sends only what has changed.
    A slot's list may grow from one step to the next, or be replaced, but not change otherwise."""

    def __init__(self, slots: int, pages: int, device: torch.device) -> None:
        self.slots = slots
        self.host = np.zeros((slots + 1, pages), np.int32)  # the last row is padding's
        self.tensor = torch.zeros(slots + 1, pages, dtype=torch.int32, device=device)
        self.gathered = torch.zeros_like(self.tensor)  # the rows of a step's requests
        self._lists: list[Sequence[int]] = [()] * (slots + 1)
        self._counts = [0] * (slots + 1)

    def update(self, slots: Sequence[int], lists: Sequence[Sequence[int]]) -> np.ndarray:
        """Sets the host's rows, and returns the flat places that the device has yet to get."""
        own = itemgetter(*slots, -1)  # with one more, so that it always gives a tuple
        replaced = map(is_not, lists, own(self._lists))
        changed = map(or_, replaced, map(ne, map(len, lists), own(self._counts)))
        places: list[np.ndarray] = [np.zeros(0, np.int32)]
        for slot, pages in list(compress(zip(slots, lists, strict=True), changed)):
            first = self._counts[slot] if pages is self._lists[slot] else 0
            count, end = len(pages), max(len(pages), self._counts[slot])
            self.host[slot, first:count], self.host[slot, count:end] = pages[first:], 0
            self._lists[slot], self._counts[slot] = pages, count
            start = slot * self.host.shape[1]
            places.append(np.arange(start + first, start + end))
        return np.concatenate(places)


class FixedBatch:
    """`size` decoding requests with `length` tokens each, of which their state keeps `kept`. A step
    calls `fill` on the host, and then `gather_pages` on the device, which a graph can hold. The
    batch's host copies describe only padding."""

    def __init__(
        self, table: FixedPageTable, size: int, page_size: int, length: int = 1, kept: int = 1
    ) -> None:
        self._table, self._page_size, device = table, page_size, table.tensor.device
        self._offsets, self._kept, tokens = np.arange(length), kept, size * length
        padding = 0, -1, -1, -1, 0, length, table.slots, table.host.size - 1, 0
        # Rows start on 16 bytes: Triton compiles a kernel again for a pointer that does not.
        self._padding = np.array(padding, np.int32)[:, None].repeat(tokens + -tokens % 4, 1)
        self._memory = torch.tensor(self._padding, device=device)
        fields = {
            name: self._memory[row, : tokens if row < _FIRST_OF_REQUESTS else size]
            for row, name in enumerate(_FIELDS)
        }
        self.tokens, self._rows = fields.pop("tokens"), fields.pop("table_rows")
        self._places, self._pages = fields.pop("places"), fields.pop("pages")
        constant = np.arange(size + 1) * length, np.arange(tokens) // length
        fields["starts"], fields["owners"] = upload(constant, device)
        fields["page_table"] = table.gathered[:size]
        lengths, cached = (length,) * size, (PADDING.cached,) * size
        self._decode = Sequences(slice(0, tokens), lengths, cached, page_size, **fields)
        self.batch = Batch(self._decode.positions, self._decode.cache_rows, self._decode, None)

    def fill(
        self,
        tokens: np.ndarray,
        slots: Sequence[int],
        cached: Sequence[int],
        lists: Sequence[Sequence[int]],
    ) -> None:
        """Sends the first requests, in one copy. The others are padding."""
        table, memory = self._table, self._memory
        staged = torch.empty(memory.shape, dtype=torch.int32, pin_memory=memory.is_cuda)
        host = staged.numpy()
        host[:] = self._padding
        host[0, : len(tokens)] = tokens
        if count := len(slots):
            places = table.update(slots, lists)
            if len(places) <= len(self._places):
                host[7:, : len(places)] = places, table.host.take(places)
            else:  # a request has joined
                index, pages = upload([places, table.host.take(places)], memory.device)
                table.tensor.view(-1)[index] = pages
            rows, before = np.array(slots), np.array(cached)
            positions = before[:, None] + self._offsets
            page, offset = np.divmod(positions, self._page_size)
            cache_rows = table.host[rows[:, None], page] * self._page_size + offset
            host[1, : positions.size], host[2, : positions.size] = positions.flat, cache_rows.flat
            host[3, :count] = host[6, :count] = rows
            host[4, :count], host[5, :count] = before > 0, self._kept
        memory.copy_(staged, non_blocking=True)

    def gather_pages(self) -> None:
        table = self._table.tensor
        table.view(-1)[self._places] = self._pages
        torch.index_select(table, 0, self._rows, out=self._decode.page_table)
