"""MoE dispatch and combine: moves tokens to the ranks that hold their experts, and results back."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.distributed.collectives import Axis


class Routed(NamedTuple):
    """Tokens with their chosen experts. Expert -1 is one that this rank does not compute."""

    x: Tensor  # [T, hidden]
    experts: Tensor  # [T, active] int32
    weights: Tensor  # [T, active] fp32


class Dispatcher(Protocol):
    """How one MoE layer reaches its experts. An all-to-all library such as DeepEP fits here."""

    def dispatch(self, tokens: Routed, spare_rows: int) -> Callable[[], Routed]:
        """Starts sending this group's tokens, of which the busiest group has `spare_rows` more.
        The function that it returns waits, and gives the tokens that this rank computes, with the
        numbers that their experts have here."""

    def combine(self, outputs: Tensor, count: int) -> Tensor:
        """From the outputs for those tokens to the outputs for this group's `count`, which are
        still to be summed over its tensor-parallel ranks."""


class AllGatherDispatcher(NamedTuple):
    """All-gathers the tokens of the data-parallel groups, and reduce-scatters the outputs. Its
    shapes do not depend on the routing, so it can be captured in a CUDA graph."""

    groups: Axis
    held: range | None  # with expert parallelism, this rank's experts

    def dispatch(self, tokens: Routed, spare_rows: int) -> Callable[[], Routed]:
        if self.groups.size == 1:
            return lambda: self._local(tokens)
        x, choices = tokens.x, torch.stack([tokens.experts, tokens.weights.view(torch.int32)], 1)
        if spare_rows:
            x, choices = F.pad(x, (0, 0, 0, spare_rows)), F.pad(choices, (0,) * 5 + (spare_rows,))
            choices[-spare_rows:, 0] = -1
        all_x, all_choices = self.groups.begin_all_gather(x), self.groups.begin_all_gather(choices)

        def arrived() -> Routed:
            experts, weights = (column.contiguous() for column in all_choices().unbind(1))
            return self._local(Routed(all_x(), experts, weights.view(torch.float32)))

        return arrived

    def combine(self, outputs: Tensor, count: int) -> Tensor:
        return outputs if self.groups.size == 1 else self.groups.reduce_scatter(outputs)[:count]

    def _local(self, tokens: Routed) -> Routed:
        if self.held is None:
            return tokens
        numbers = tokens.experts - self.held.start
        elsewhere = (numbers < 0) | (numbers >= len(self.held))
        return tokens._replace(experts=numbers.masked_fill_(elsewhere, -1))
