"""Every cache part of one request as numbered rows of bytes, and where they lie in the pools.

Both ends derive this from the cache layout alone, so no part needs code of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.cache.parts import PartLayout
from disagg.cache.pools import CachePools
from disagg.transfer.frames import FRAME_BYTES
from disagg.v1.worker_pb2 import Manifest, ManifestPart


class PartRows(NamedTuple):
    """A unit (one layer's page or slot) is cut into equal pieces that each fit a frame."""

    layout: PartLayout
    pool: Tensor  # uint8 [layers * pool units * pieces, row bytes]
    pieces: int
    units: np.ndarray  # the request's pages, or its slot

    @property
    def row_bytes(self) -> int:
        return self.pool.shape[1]

    @property
    def rows(self) -> int:
        return self.rows_in(len(self.units))

    def rows_in(self, units: int) -> int:
        return units * len(self.layout.layers) * self.pieces

    def places(self, first_row: int, end_row: int) -> np.ndarray:
        """The rows of `pool` that hold this range of the request's rows."""
        unit, within = np.divmod(np.arange(first_row, end_row), self.rows_in(1))
        layer, piece = np.divmod(within, self.pieces)
        layer_rows = len(self.pool) // len(self.layout.layers)
        return layer * layer_rows + self.units[unit] * self.pieces + piece


def rows_of(cache: CachePools, pages: Sequence[int], slot: int) -> list[PartRows]:
    parts = []
    for layout, tensor in zip(cache.layout.parts, cache.tensors, strict=True):
        pieces = -(-layout.unit_bytes // FRAME_BYTES)
        while layout.unit_bytes % pieces:
            pieces += 1
        pool = tensor.view(torch.uint8).view(-1, layout.unit_bytes // pieces)
        parts.append(
            PartRows(layout, pool, pieces, np.array(pages if layout.part.paged else [slot]))
        )
    return parts


def manifest_of(parts: Sequence[PartRows]) -> Manifest:
    return Manifest(
        parts=[
            ManifestPart(name=p.layout.part.name, rows=p.rows, row_bytes=p.row_bytes) for p in parts
        ]
    )
