"""Keys and values for prefill attention, and the GQA KV cache that they are read from."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from disagg_kernels.packing import SHRINK
from disagg_kernels.paging import read_range


class Keys(NamedTuple):
    keys: Tensor  # [S, kv heads, d]
    values: Tensor  # [S, kv heads, dv]
    # [S, r]: the last r key channels, if all heads have them in common. `keys` may then lack them.
    shared: Tensor | None = None


# (a sequence's pages, start, end) -> the keys of those positions
ReadHistory = Callable[[Tensor, int, int], Keys]


class GqaCache(NamedTuple):
    """The paged KV cache of a GQA layer.

    Pools [pages, page, kv heads, d]. In 8 bits (e4m3), a value is its entry times the scale.
    """

    keys: Tensor
    values: Tensor
    key_scale: float = 1.0
    value_scale: float = 1.0

    @property
    def quantized(self) -> bool:
        return self.keys.dtype in SHRINK

    def read(self, pick: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Keys:
        """The entries that `pick` takes from each pool."""

        def one(pool: Tensor, scale: float) -> Tensor:
            if not self.quantized:
                return pick(pool)
            return pick(pool.view(torch.uint8)).view(pool.dtype).to(dtype).mul_(scale)

        return Keys(one(self.keys, self.key_scale), one(self.values, self.value_scale))

    def reader(self, dtype: torch.dtype) -> ReadHistory:
        return lambda *where: self.read(lambda pool: read_range(pool, *where), dtype)
