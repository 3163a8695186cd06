"""The memory plan of `--dry-run`: what a rank would hold, from config.json alone."""

from collections.abc import Mapping
from typing import Any

import psutil
import torch

from disagg.common.errors import ConfigError
from disagg.common.settings import EngineConfig
from disagg.distributed.tensor_parallel import Ranks
from disagg.engine.startup.builder import CHUNK_SIZES, choose_dtype, model_settings
from disagg.engine.startup.profiling import CPU_CACHE_BYTES, GPU_UNSEEN_BYTES
from disagg.engine.startup.sizing import MOST_SEQS, Sizes, size_cache
from disagg.models.footprint import held_bytes, outline_model

H100_BYTES = 79 << 30
# A worker measures its largest step. This allowance stands in for that: for each token of a chunk,
# room for so many vectors of the hidden size.
STEP_VECTORS = 64


class MemoryPlan:
    """A worker's predicted memory use, with a GPU of `memory_bytes` to each rank unless the device
    is `cpu`. Bytes are one rank's, except for `moved_bytes`."""

    def __init__(
        self,
        document: Mapping[str, Any],
        config: EngineConfig,
        request_tokens: int,
        ranks: int = 1,
        memory_bytes: int | None = None,
    ) -> None:
        on_cpu = config.device == "cpu"
        self.dtype = dtype = choose_dtype(config.dtype, on_cpu, document)
        model = outline_model(document, dtype, ranks=Ranks(0, ranks), **model_settings(config))
        layout, whole = (model.cache_layout(config.page_size, whole=w) for w in (False, True))
        default = psutil.virtual_memory().total // ranks if on_cpu else _gpu_bytes()
        self.memory_bytes = memory = memory_bytes or default
        chunk = config.chunk_size or CHUNK_SIZES["cpu" if on_cpu else "cuda"]
        # An estimate of one step, the sampler, the CUDA context and a margin.
        self.working_bytes = chunk * STEP_VECTORS * model.hidden_size * dtype.itemsize
        self.working_bytes += (config.max_seqs or MOST_SEQS) * model.vocab_size * 4
        if not on_cpu:
            self.working_bytes += (
                GPU_UNSEEN_BYTES + memory - int(memory * config.gpu_memory_utilization)
            )
        self.weight_bytes, self.state_bytes = held_bytes(model), layout.slot_bytes
        self.token_bytes = layout.page_bytes // layout.page_size
        self.request_bytes, self.moved_bytes = (
            x.pages_for(request_tokens) * x.page_bytes + x.slot_bytes for x in (layout, whole)
        )

        left = memory - self.weight_bytes - self.working_bytes
        budget, sizes = min(left, CPU_CACHE_BYTES) if on_cpu else left, Sizes(0, 0, 0, 0, 0)
        self.obstacle: str | None = None  # why the request would not fit
        try:
            sizes = size_cache(config, layout, model.max_positions, budget)
            if request_tokens > sizes.max_model_len:
                self.obstacle = f"a request can have at most {sizes.max_model_len:,} tokens"
        except ConfigError as error:
            self.obstacle = str(error)
        pages, self.slots, _, self.snapshots, self.cache_bytes = sizes
        self.cache_tokens = pages * layout.page_size
        self.host_bytes = pages * layout.host_page_bytes  # besides `cache_bytes`
        if self.cache_bytes > left:
            self.obstacle = f"each rank is {(self.cache_bytes - left) / 2**30:,.2f} GiB short"


def _gpu_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory
    return H100_BYTES
