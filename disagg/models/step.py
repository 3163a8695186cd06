"""What every layer receives besides its input."""

from dataclasses import dataclass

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
