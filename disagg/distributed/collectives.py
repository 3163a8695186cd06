"""The collectives of one axis of a worker's layout, over torch.distributed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from disagg.common.errors import ConfigError

# PyTorch 2.13 has new names for these two, and warns of the old.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Axis:
    """The ranks along one axis, seen from one of them. All must call the same collectives in the
    same order. Without `group` a model can be loaded, but not run."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None
    # An all-reduce for small messages, which gives None for a tensor that it cannot take.
    small_sum: Callable[[Tensor], Tensor | None] | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.size:
            raise ConfigError(f"there is no rank {self.rank} in a group of {self.size}")

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce. It may overwrite x."""
        if self.size == 1:
            return x
        if self.small_sum and (total := self.small_sum(x)) is not None:
            return total
        dist.all_reduce(x, group=self._joined())
        return x

    def begin_all_gather(self, x: Tensor) -> Callable[[], Tensor]:
        """Starts an all-gather of rows. The function that it returns waits, and gives them."""
        rows = x.new_empty(self.size * len(x), *x.shape[1:])
        work = _all_gather(rows, x.contiguous(), self._joined(), async_op=True)
        return lambda: (work.wait(), rows)[1]

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's rows, in rank order."""
        rows = x.new_empty(self.size * len(x), *x.shape[1:])
        _all_gather(rows, x.contiguous(), self._joined())
        return rows

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This rank's equal share of the rows of the sum."""
        rows = x.new_empty(len(x) // self.size, *x.shape[1:])
        _reduce_scatter(rows, x.contiguous(), group=self._joined())
        return rows

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Sends each rank its run of the rows of x, and joins the runs that they send."""
        rows = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(rows, x.contiguous(), list(received), list(sent), self._joined())
        return rows

    def gather_columns(self, x: Tensor) -> Tensor:
        """On rank 0, every rank's x [T, n] side by side. The others get [T, 0]."""
        if self.size == 1:
            return x
        pieces = None if self.rank else [torch.empty_like(x) for _ in range(self.size)]
        dist.gather(x, pieces, group=self._joined(), group_dst=0)
        return torch.cat(pieces, 1) if pieces else x[:, :0]

    def broadcast(self, x: Tensor, source: int) -> Tensor:
        """Broadcast from rank `source`, in place."""
        if self.size > 1:
            dist.broadcast(x, group=self._joined(), group_src=source)
        return x

    def send(self, x: Tensor, target: int) -> None:
        self._joined().send([x], target, 0).wait()

    def receive(self, x: Tensor, source: int) -> None:
        """Fills x with what rank `source` sends."""
        self._joined().recv([x], source, 0).wait()

    def _joined(self) -> dist.ProcessGroup:
        if self.group is None:  # torch would take None for the process's default group
            raise ConfigError(f"a step on {self.size} ranks needs their process group")
        return self.group
