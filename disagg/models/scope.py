"""What a layer is built from: its place in the checkpoint, its rank, the device and the kernels.

An axis given as a `Share` is read only in part, so a layer shards itself by naming its heads or
its width as one.
"""

from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from disagg.cache.format import CacheFormat
from disagg.models.layers.linear import Linear
from disagg.models.ranks import ONE_RANK, Ranks, Share
from disagg_kernels.backends import Kernels


class TensorSource(Protocol):
    def has(self, prefix: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...


@dataclass(frozen=True)
class Scope:
    source: TensorSource
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype
    cache_format: CacheFormat = field(default_factory=CacheFormat)
    prefix: str = ""
    layer: int = -1
    ranks: Ranks = ONE_RANK

    def at(self, *spellings: str) -> "Scope":
        """A submodule, under the first of its spellings that the checkpoint uses."""
        name = spellings[0]
        if len(spellings) > 1:
            name = next(filter(self.has, spellings), name)
        return replace(self, prefix=f"{self.prefix}{name}.")

    def at_layer(self, layer: int) -> "Scope":
        return replace(self.at(f"layers.{layer}"), layer=layer)

    def has(self, name: str) -> bool:
        return self.source.has(self.prefix + name)

    def view(self, name: str, *shape: int | Share) -> Tensor:
        """This rank's part of the tensor as stored, for a caller that copies it into place."""
        axes = [Share.of(axis) for axis in shape]
        whole = self.source.read(self.prefix + name, tuple(axis.whole for axis in axes))
        return whole[tuple(axis.slice for axis in axes)]

    def tensor(self, name: str, *shape: int | Share, dtype: torch.dtype | None = None) -> Tensor:
        return self.view(name, *shape).to(self.device, dtype or self.dtype, copy=True)

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def linear(self, inputs: int | Share, *, bias: bool = False, **outputs: int | Share) -> Linear:
        """The named projections of one input, merged into one product. With a share of the inputs
        it gives one term of a sum over the ranks, and the first term has the bias."""
        weight = torch.cat(
            [self.tensor(f"{name}.weight", n, inputs) for name, n in outputs.items()]
        )
        if not bias:
            return Linear(weight)
        biases = torch.cat([self.tensor(f"{name}.bias", n) for name, n in outputs.items()])
        return Linear(weight, biases.zero_() if Share.of(inputs).start else biases)
