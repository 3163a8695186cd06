"""Tensor parallelism: one rank's share of each axis, and the collectives that join the shares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec

import torch
import torch.distributed as dist
from torch import Tensor

from disagg.common.errors import ConfigError

P = ParamSpec("P")


@dataclass(frozen=True)
class Share:
    """One rank's shard of an axis: `count` of `whole`, from `start`."""

    whole: int
    start: int
    count: int

    @staticmethod
    def of(axis: "int | Share") -> "Share":
        return axis if isinstance(axis, Share) else Share(axis, 0, axis)

    @property
    def slice(self) -> slice:
        return slice(self.start, self.start + self.count)

    def __mul__(self, width: int) -> "Share":
        """Scales a shard of heads to one of their channels."""
        return Share(self.whole * width, self.start * width, self.count * width)


@dataclass(frozen=True)
class Ranks:
    """A tensor-parallel group, seen from one rank. Without `group` it can load but not run."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.size:
            raise ConfigError(f"there is no rank {self.rank} in a group of {self.size}")

    def share(self, whole: int, what: str) -> Share:
        if whole % self.size:
            raise ConfigError(f"--tensor-parallel {self.size} does not divide the {whole} {what}")
        count = whole // self.size
        return Share(whole, self.rank * count, count)

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce, in place."""
        if self.size > 1:
            dist.all_reduce(x, group=self._joined())
        return x

    def summed(self, layer: Callable[P, Tensor]) -> Callable[P, Tensor]:
        """Wraps a row-parallel layer in an all-reduce."""
        if self.size == 1:
            return layer
        return lambda *args, **kwargs: self.sum(layer(*args, **kwargs))

    def gather(self, x: Tensor) -> Tensor:
        """All-gather of x [T, n] along its last axis."""
        if self.size == 1:
            return x
        pieces = [torch.empty_like(x) for _ in range(self.size)]
        dist.all_gather(pieces, x, group=self._joined())
        return torch.cat(pieces, 1)

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        """Broadcast from rank `source`, in place."""
        if self.size > 1:
            self._joined().broadcast(x, source).wait()
        return x

    def _joined(self) -> dist.ProcessGroup:
        if self.group is None:  # torch would take None for the process's default group
            raise ConfigError(f"a step on {self.size} ranks needs their process group")
        return self.group


ONE_RANK = Ranks()
