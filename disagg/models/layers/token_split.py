"""Sequence parallelism: in a long prefill, tensor-parallel ranks divide by tokens the work that
each would otherwise repeat (the residual and its norms, the indexer, and sparse attention)."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from disagg.distributed.collectives import Axis
from disagg_kernels.batch import Sequences, upload
from disagg_kernels.rounding import Activations, plain

# A shorter prefill is bound by its launches, of which splitting has more.
LEAST_TOKENS = 1024


class WholeRows:
    """A residual that has every token on every rank. The MoE of the busiest data-parallel group
    gets `spare` more rows than this group's."""

    def __init__(self, ranks: Axis, spare: int = 0) -> None:
        self._ranks, self.spare = ranks, spare

    def take(self, x: Tensor) -> Tensor:
        """This rank's rows of a tensor that has them all."""
        return x

    def gather(self, x: Tensor) -> Tensor:
        """Every token's row, from this rank's."""
        return x

    def gather_input(self, x: Activations) -> Activations:
        """The same for a sublayer's input, which may be rounded."""
        return x

    def reduce(self, x: Tensor) -> Tensor:
        """This rank's rows of the sum of the ranks' x."""
        return self._ranks.sum(x)


class SplitRows(WholeRows):
    """A residual of which each rank has an equal run of the `tokens`, padded with zeros."""

    def __init__(self, ranks: Axis, spare: int, tokens: int) -> None:
        super().__init__(ranks, spare)
        self._tokens, self._padding = tokens, -tokens % ranks.size

    def take(self, x: Tensor) -> Tensor:
        return self._padded(x).chunk(self._ranks.size)[self._ranks.rank].clone()

    def gather(self, x: Tensor) -> Tensor:
        return self._ranks.all_gather(x)[: self._tokens]

    def gather_input(self, x: Activations) -> Activations:
        return self.gather(plain(x))  # some readers need 16 bits, and those alone are sent

    def reduce(self, x: Tensor) -> Tensor:
        return self._ranks.reduce_scatter(self._padded(x))

    def _padded(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, self._padding)) if self._padding else x


class PrefillSplit:
    """A step's prefill tokens, divided between the ranks for sparse attention. A rank then reads
    each selected row once for all heads. `own` describes its tokens."""

    def __init__(self, ranks: Axis, prefill: Sequences) -> None:
        bounds = [len(prefill.owners) * rank // ranks.size for rank in range(ranks.size + 1)]
        self._ranks, self._counts = ranks, [end - first for first, end in pairwise(bounds)]
        self._own_counts = [self._counts[ranks.rank]] * ranks.size
        self.own = _cut(prefill, *bounds[ranks.rank :][:2])

    def to_tokens(self, x: Tensor) -> Tensor:
        """From [all tokens, this rank's heads, width] to [this rank's tokens, all heads, width]."""
        runs = self._ranks.all_to_all(x, self._counts, self._own_counts)
        return runs.unflatten(0, (self._ranks.size, -1)).transpose(0, 1).flatten(1, 2).contiguous()

    def to_heads(self, x: Tensor) -> Tensor:
        """The inverse."""
        runs = x.unflatten(1, (self._ranks.size, -1)).transpose(0, 1).flatten(0, 1)
        return self._ranks.all_to_all(runs, self._own_counts, self._counts)


def _cut(sequences: Sequences, first: int, end: int) -> Sequences:
    """The sequences' tokens from `first` to `end`, as sequences of their own."""
    starts = np.cumsum([0, *sequences.lengths])
    low, high = int(starts.searchsorted(first, "right")) - 1, int(starts.searchsorted(end))
    bounds = starts[low : high + 1].clip(first, end)
    lengths, cached = np.diff(bounds), sequences.cached[low:high] + bounds[:-1] - starts[low:high]
    on_device = upload([bounds - first, lengths, cached > 0], sequences.starts.device)
    # Copies, since Triton compiles a kernel again for a pointer that is not on 16 bytes.
    return replace(
        sequences,
        tokens=slice(sequences.tokens.start + first, sequences.tokens.start + end),
        lengths=tuple(lengths.tolist()),
        cached=tuple(cached.tolist()),
        starts=on_device[0],
        kept=on_device[1],
        has_state=on_device[2],
        slots=sequences.slots[low:high].clone(),
        page_table=sequences.page_table[low:high].clone(),
        owners=sequences.owners[first:end] - low,
        positions=sequences.positions[first:end].clone(),
        cache_rows=sequences.cache_rows[first:end].clone(),
    )
