"""What every layer receives besides its input."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from disagg.cache.pools import CachePools
from disagg_kernels.batch import Batch
from disagg_kernels.indexer import Selection
from disagg_kernels.rope import Rotation


@dataclass
class Step:
    batch: Batch
    cache: CachePools
    rotation: Rotation | None
    # The latest indexer's choice, which layers without an indexer of their own reuse.
    selection: Selection | None = None


def join_phases(parts: Sequence[Tensor]) -> Tensor:
    """The decode rows and the prefill rows as one tensor, with no copy if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
