"""Batch metadata of a step. It is built once, on the host, and serves every backend."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg_kernels.paging import Pasts, group_pasts, rows_at


class Span(NamedTuple):
    """One request's run of tokens in a step."""

    cached: int  # tokens before this run
    length: int
    pages: Sequence[int]
    slot: int
    decoding: bool = False
    kept: int | None = None  # a decoding span may commit only this many tokens to its state


# Fills a batch up to a fixed size. It reads and writes no page and no slot.
PADDING = Span(cached=-1, length=1, pages=(), slot=-1, decoding=True)


@dataclass(frozen=True)
class Sequences:
    """N spans of one phase, packed into T tokens. Tensors are int32, on the device."""

    tokens: slice  # where the T tokens lie in the step
    lengths: tuple[int, ...]  # host copies: the GPU decode path never needs them
    cached: tuple[int, ...]
    page_size: int
    starts: Tensor  # [N + 1] first token of each sequence
    slots: Tensor  # [N] row in the per-request pools, -1 for padding
    has_state: Tensor  # [N] 0: start from zero, whatever the slot holds
    kept: Tensor  # [N] tokens that stay: all but rejected draft tokens
    page_table: Tensor  # [N, pages]
    owners: Tensor  # [T] sequence of each token
    positions: Tensor  # [T] -1 for padding
    cache_rows: Tensor  # [T] page * page_size + offset, -1 for padding

    def __len__(self) -> int:
        return len(self.lengths)

    def of(self, x: Tensor) -> Tensor:
        """Their rows of a tensor that has one for each of the step's tokens."""
        whole = not self.tokens.start and self.tokens.stop == x.shape[0]  # a slice is not free
        return x if whole else x[self.tokens]

    def spans(self) -> Iterator[tuple[int, slice]]:
        """Each sequence's number and its tokens."""
        for number, end in enumerate(accumulate(self.lengths)):
            yield number, slice(end - self.lengths[number], end)

    def after_kept(self, length: int, read: bool, skip: int = 0) -> "Batch":
        """Decoding spans of `length` that begin `skip` after the kept tokens, and keep nothing.
        It is worked out on the device, so its `cached` is true only if the device may be `read`."""
        count, live = len(self), self.slots >= 0
        ends = self.positions[self.starts[:-1]] + self.kept
        cached = torch.where(live, ends + skip if skip else ends, -1)
        numbers = torch.arange((count + 1) * length, dtype=torch.int32, device=cached.device)
        positions = cached[:, None] + numbers[:length] * live[:, None]
        decode = replace(
            self,
            tokens=slice(0, count * length),
            lengths=(length,) * count,
            cached=tuple(cached.tolist()) if read else self.cached,
            starts=numbers[: count + 1] * length,
            has_state=live.int(),
            kept=torch.zeros_like(self.kept),
            owners=numbers[: count * length] // length,
            positions=positions.flatten(),
            cache_rows=rows_at(self.page_table, positions, self.page_size).flatten().int(),
        )
        return Batch(decode.positions, decode.cache_rows, decode, prefill=None)

    @cached_property
    def pasts(self) -> list[Pasts]:
        """Each token's cache rows, computed once for all layers of reference decoding."""
        return group_pasts(self.page_table[self.owners], self.positions, self.page_size)


@dataclass(frozen=True)
class Batch:
    """A step's tokens: the decoding spans first, then the prefilling ones."""

    positions: Tensor  # [tokens]
    cache_rows: Tensor  # [tokens]
    decode: Sequences | None
    prefill: Sequences | None

    @classmethod
    def build(cls, spans: Sequence[Span], page_size: int, device: torch.device) -> "Batch":
        return cls.build_with(spans, page_size, device)[0]

    @classmethod
    def build_with(
        cls, spans: Sequence[Span], page_size: int, device: torch.device, *others: np.ndarray
    ) -> tuple["Batch", list[Tensor]]:
        """Also uploads the `others`, in the same copy."""
        if not spans:
            raise ValueError("a batch needs at least one span")
        decoding = sum(span.decoding for span in spans)
        if not all(span.decoding for span in spans[:decoding]):
            raise ValueError("decoding spans must come before prefilling ones")
        for span in spans:
            _check(span, page_size)
        phases = spans[:decoding], spans[decoding:]
        arrays = [_describe(phase, page_size) if phase else {} for phase in phases]
        names = ("positions", "cache_rows") if all(phases) else ()  # else the one phase's serve
        joined = [np.concatenate([a[name] for a in arrays]) for name in names]
        tensors = iter(upload([*(x for a in arrays for x in a.values()), *joined, *others], device))

        groups, first = [], 0
        for phase, named in zip(phases, arrays, strict=True):
            lengths, cached = tuple(s.length for s in phase), tuple(s.cached for s in phase)
            fields = {name: next(tensors) for name in named}
            tokens = slice(first, first := first + sum(lengths))
            groups.append(
                Sequences(tokens, lengths, cached, page_size, **fields) if phase else None
            )
        first_phase = next(filter(None, groups))
        step = [next(tensors) for _ in joined] or [first_phase.positions, first_phase.cache_rows]
        return cls(step[0], step[1], decode=groups[0], prefill=groups[1]), list(tensors)


def upload(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Send int32 arrays in one copy that does not wait for the device."""
    packed, offsets = pack(arrays, device)
    packed = packed.to(device, non_blocking=True)
    runs = ((packed[o : o + a.size], a) for a, o in zip(arrays, offsets, strict=True))
    return [run if a.ndim == 1 else run.view(a.shape) for run, a in runs]


def pack(arrays: Sequence[np.ndarray], device: torch.device) -> tuple[Tensor, list[int]]:
    """Host memory that the device can fetch, and where each array begins in it."""
    # 16-byte alignment: Triton compiles a kernel again for a pointer without it.
    *offsets, size = accumulate((-(-array.size // 4) * 4 for array in arrays), initial=0)
    packed = torch.empty(size, dtype=torch.int32, pin_memory=device.type == "cuda")
    host = packed.numpy()
    for array, offset in zip(arrays, offsets, strict=True):
        host[offset : offset + array.size] = array.ravel()
    return packed, offsets


def _check(span: Span, page_size: int) -> None:
    if span.length < 1:
        raise ValueError("a span needs at least one token")
    if span.cached >= 0 and span.cached + span.length > len(span.pages) * page_size:
        raise ValueError(f"{len(span.pages)} pages cannot hold {span.cached + span.length} tokens")
    if span.kept is not None and not (span.decoding and 0 <= span.kept <= span.length):
        raise ValueError("kept must lie within a decoding span")


def _describe(spans: Sequence[Span], page_size: int) -> dict[str, np.ndarray]:
    columns = [(s.cached, s.length, s.slot, s.length if s.kept is None else s.kept) for s in spans]
    cached, lengths, slots, kept = np.array(columns, np.int32).T
    starts = np.array([0, *accumulate(s.length for s in spans)])
    owners = np.arange(len(spans)).repeat(lengths)
    page_table = np.zeros((len(spans), max([1, *(len(s.pages) for s in spans)])), np.int32)
    for row, span in zip(page_table, spans, strict=True):
        row[: len(span.pages)] = span.pages
    before = cached[owners]
    positions = before + (np.arange(starts[-1]) - starts[owners]) * (before >= 0)
    pages, offsets = np.divmod(positions, page_size)
    rows = page_table[owners, pages] * page_size + offsets
    return {
        "starts": starts,
        "slots": slots,
        "has_state": cached > 0,
        "kept": kept,
        "page_table": page_table,
        "owners": owners,
        "positions": positions,
        "cache_rows": np.where(positions >= 0, rows, -1),
    }
