"""The inputs of a probe: seeded numbers, and batches on shuffled pages."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from disagg_kernels.batch import PADDING, Batch, Sequences, Span
from disagg_kernels.packing import ScaleFormat, packed
from disagg_kernels.rope import Rotation

FEW = 3


class Draw:
    """Seeded random inputs for a probe.

    For a step of about `tokens` tokens. `arrange` lays weights out for the backend.
    """

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        page_size: int,
        tokens: int,
        arrange: Callable[[Any], Any],
    ) -> None:
        self.device, self.dtype, self.page_size = device, dtype, page_size
        self.tokens, self.arrange = tokens, arrange
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, device=self.device, generator=self._generator)
        return values.to(dtype or self.dtype)

    def fp32(self, *shape: int) -> Tensor:
        return self.normal(*shape, dtype=torch.float32)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device, generator=self._generator) * (high - low) + low

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """int32, from `low` to `high` inclusive."""
        values = torch.randint(low, high + 1, shape, device=self.device, generator=self._generator)
        return values.int()

    def columns(self, tokens: int, *shape: int) -> Tensor:
        """[tokens, *shape], cut from a wider projection as the layers' inputs are."""
        width = torch.Size(shape).numel()
        return self.normal(tokens, width + 16 - width % 16)[:, :width].unflatten(1, shape)

    def rotation(self, tokens: int, width: int, pairs: bool) -> Rotation:
        angles = self.uniform(-3, 3, tokens, width // 2)
        return Rotation(angles.cos(), angles.sin(), pairs)

    def prefilling(self, cached: int = 70) -> "Paged":
        """A chunk with a history, and a fresh prompt."""
        return Paged(self, [(cached, self.tokens), (0, 9)], decoding=False)

    def decoding(self, cached: int = 70) -> "Paged":
        """Up to a dozen requests, and then one row of padding."""
        return Paged(self, [(cached + 37 * n, 1) for n in range(min(self.tokens - 1, 12))], True)


class Paged:
    """A batch on shuffled pages.

    Spans of (cached, length). Span n has slot n + 1. Slot 0 and page 0 belong to none.
    """

    def __init__(self, draw: Draw, shapes: Sequence[tuple[int, int]], decoding: bool) -> None:
        self._draw, size = draw, draw.page_size
        counts = [-(-(cached + length) // size) for cached, length in shapes]
        self.pages, self.slots = sum(counts) + 1, len(shapes) + 1
        free = random.Random(0).sample(range(1, self.pages), sum(counts))
        self._spans = [
            Span(*shape, [free.pop() for _ in range(count)], n + 1, decoding)
            for n, (shape, count) in enumerate(zip(shapes, counts, strict=True))
        ]
        batch = Batch.build(self._spans + [PADDING] * decoding, size, draw.device)
        sequences = batch.decode or batch.prefill
        assert sequences
        self.sequences: Sequences = sequences
        self.tokens = len(sequences.owners)
        self.live = slice(0, self.tokens - decoding)

    def rows(self, pool: int = 1) -> Tensor:
        """Of every entry that the spans have finished, at `pool` tokens to an entry."""
        each = self._draw.page_size // pool
        rows = [
            span.pages[entry // each] * each + entry % each
            for span in self._spans
            for entry in range((span.cached + span.length) // pool)
        ]
        return torch.tensor(rows, device=self._draw.device)

    def blank(self, dtype: torch.dtype, *entry: int, pool: int = 1) -> Tensor:
        """A paged pool of NaN, as any pool may be where it has not been written."""
        shape = self.pages, self._draw.page_size // pool, *entry
        nothing = 255 if dtype == torch.uint8 else torch.nan
        return torch.full(shape, nothing, device=self._draw.device).to(dtype)

    def filled(self, entries: Callable[[int], Tensor], pool: int = 1) -> Tensor:
        """A paged pool with `entries(count)` in the spans' rows."""
        rows = self.rows(pool)
        values = entries(len(rows))
        cache = self.blank(values.dtype, *values.shape[1:], pool=pool)
        bits = torch.uint8 if values.element_size() == 1 else values.dtype  # e4m3 has no scatter
        cache.view(bits).flatten(0, 1)[rows] = values.view(bits)
        return cache

    def latents(self, rank: int, shared: int, scales: ScaleFormat | None) -> Tensor:
        def records(count: int) -> Tensor:
            plain = self._draw.normal(count, rank + shared)
            return packed(plain, rank, scales) if scales else plain

        return self.filled(records)
