"""The updates of recurrent state that speculative decoding has verified, and not yet committed.

With draft tokens, a decoding slot's state and convolution history are one step behind. The next
step's kernel commits the accepted tokens as it reads the state, so that is read once a step.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from disagg.kv_cache.parts import CacheLayout, CachePart
from disagg_kernels.kda import Uncommitted
from disagg_kernels.kda.commit import commit

STATE, HISTORY = "kda_state", "conv_history"  # the names of the cache's parts


class UncommittedTokens:
    """Up to `queries` for each slot, in every layer that has those parts. They are never
    transferred or prefix-cached, and a slot's are dropped before its request first decodes."""

    def __init__(self, layout: CacheLayout, slots: int, queries: int, device: torch.device) -> None:
        self.accepted = torch.zeros(slots + 1, dtype=torch.int32, device=device)  # last: padding's
        self._parts = {
            (p.part.name, layer): p
            for p in layout.parts
            if p.part.name in (STATE, HISTORY)
            for layer in p.layers
        }
        self.layers: dict[int, Uncommitted] = {}
        for layer in {layer for _, layer in self._parts}:
            heads, dim, _ = self._parts[STATE, layer].unit_shape
            dtype = self._parts[HISTORY, layer].part.dtype
            self.layers[layer] = Uncommitted(
                self.accepted[:-1],
                torch.zeros(slots, queries, heads, 3, dim, dtype=torch.float32, device=device),
                torch.zeros(slots, queries, 3 * heads * dim, dtype=dtype, device=device),
            )

    @property
    def nbytes(self) -> int:
        return sum(own.updates.nbytes + own.inputs.nbytes for own in self.layers.values())

    def commit(
        self, pools: Mapping[tuple[CachePart, int], Tensor], slot: int, computed: int
    ) -> None:
        """Brings a slot's state up to its `computed` tokens without a step. It is slow."""
        for layer, own in self.layers.items():
            states, history = (pools[self._parts[x, layer].part, layer] for x in (STATE, HISTORY))
            commit(own, states, history.flatten(2), slot, computed)
        self.forget(slot)

    def forget(self, slot: int) -> None:
        self.accepted[slot].zero_()
