"""The forward context: what every layer receives besides its input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from disagg.distributed.collectives import Axis
from disagg.kv_cache.pools import CachePools
from disagg.models.layers.token_split import PrefillSplit, WholeRows
from disagg_kernels.batch import Batch, Sequences, upload
from disagg_kernels.host_cache import Placement
from disagg_kernels.indexer import Selection
from disagg_kernels.kda import Checkpoints
from disagg_kernels.rope import Rotation
from disagg_kernels.rounding import Activations

# A layer's attention: from a Step, and tensors with a row for each token, to [tokens, width].
Attend = Callable[..., Activations]


class Snapshots:
    """State snapshots to take inside a step's chunks. For each prefilling sequence: after how many
    of its tokens, or 0 for none, and into which row of the state pools."""

    def __init__(self, prefill: Sequences, offsets: list[int], states: list[int]) -> None:
        self._offsets, self._states, self._prefill = offsets, states, prefill
        self.checkpoints = Checkpoints.of(offsets, states, prefill.lengths, prefill.starts.device)
        self._last_inputs: dict[int, list[Tensor]] = {}

    def last_inputs(self, count: int) -> list[Tensor]:
        """The step's `count` tokens before each snapshot, and their places in a pool of rings,
        [states * count]. A ring keeps position p in its row p % count."""
        if count not in self._last_inputs:
            prefill, offsets = self._prefill, np.array(self._offsets)
            starts = prefill.tokens.start + np.cumsum([0, *prefill.lengths[:-1]])
            within = offsets[:, None] - count + np.arange(count)
            tokens = starts[:, None] + within
            rows = (np.array(prefill.cached)[:, None] + within) % count
            rows += count * np.array(self._states)[:, None]
            chosen = [x[offsets > 0].ravel() for x in (tokens, rows)]
            # In int64, or each layer would convert them.
            self._last_inputs[count] = [x.long() for x in upload(chosen, prefill.starts.device)]
        return self._last_inputs[count]


@dataclass
class Step:
    batch: Batch
    cache: CachePools
    rotation: Rotation | None
    rows: WholeRows = field(default_factory=lambda: WholeRows(Axis()))  # of the residual
    snapshots: Snapshots | None = None
    split: PrefillSplit | None = None  # if the ranks divide sparse attention by tokens
    # The latest indexer's choice, which layers without an indexer of their own reuse.
    selection: Selection | None = None
    selection_is_shared: bool = False  # by every layer, as between an MTP layer's draft tokens
    placement: Placement | None = None  # of its decoding rows, when latents live on the host
    # A list while drafts are verified. The decoding spans then keep nothing at first, and these
    # calls advance the indexers' pools once `kept` is known.
    commits: list[Callable[[], object]] | None = None
    # While piecewise graphs are captured, it is told of each attention, its inputs and its output.
    cut: Callable[[Attend, Sequence[Tensor], Tensor], None] | None = None
    # When they are replayed: where the next one reads this attention's output, [T, width].
    graph_input: Tensor | None = None

    @property
    def between_graphs(self) -> bool:
        return self.graph_input is not None

    def attend(self, attend: Attend, width: int, *inputs: Tensor) -> Activations:
        """Runs all of a layer that depends on the requests' lengths. A layer calls it once."""
        if not self.cut:
            return attend(self, *inputs)
        out = inputs[0].new_zeros(len(inputs[0]), width)
        self.cut(attend, inputs, out)
        return out

    def rounding(self, wanted: int | None) -> int | None:
        """How attention may round its output. A graph takes it in 16 bits."""
        return None if self.between_graphs else wanted

    def advance(self, update: Callable[[], object]) -> None:
        """Runs an update of the decoding requests' state."""
        update()
        if self.commits is not None:
            self.commits.append(update)


def join_phases(parts: Sequence[Tensor]) -> Tensor:
    """The decode rows and the prefill rows as one tensor, with no copy if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
