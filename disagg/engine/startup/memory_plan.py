"""The memory plan of `--dry-run`: what a rank would hold, from config.json alone."""

from collections.abc import Mapping
from typing import Any

import psutil
import torch

from disagg.common.errors import ConfigError
from disagg.common.layout import Layout
from disagg.common.settings import EngineConfig
from disagg.distributed.tensor_parallel import Ranks
from disagg.engine.startup.builder import CHUNK_SIZES, choose_dtype, model_settings
from disagg.engine.startup.profiling import CPU_CACHE_BYTES, GPU_UNSEEN_BYTES
from disagg.engine.startup.sizing import MOST_SEQS, Sizes, size_cache
from disagg.models.footprint import held_bytes, outline_model
from disagg.models.model import Model

H100_BYTES = 79 << 30
# A worker measures its largest step. This allowance stands in for that: for each token of a chunk,
# room for so many vectors of the hidden size.
STEP_VECTORS = 64
DISPATCH_VECTORS = 3  # more for each other data-parallel group: its tokens, and their outputs twice


class MemoryPlan:
    """A worker's predicted memory use, with a GPU of `memory_bytes` to each rank unless the device
    is `cpu`. Bytes are those of one rank of the most loaded pipeline stage, except
    for `moved_bytes`. `cache_tokens` and `slots` are those of one data-parallel group."""

    def __init__(
        self,
        document: Mapping[str, Any],
        config: EngineConfig,
        request_tokens: int,
        layout: Layout | None = None,
        memory_bytes: int | None = None,
    ) -> None:
        on_cpu = config.device == "cpu"
        self.dtype = dtype = choose_dtype(config.dtype, on_cpu, document)
        ranks = layout or Layout()
        default = psutil.virtual_memory().total // ranks.ranks if on_cpu else _gpu_bytes()
        self.memory_bytes = memory = memory_bytes or default
        stages = [
            outline_model(document, dtype, ranks=Ranks.of(ranks, rank), **model_settings(config))
            for rank in range(ranks.ranks - ranks.group_ranks, ranks.ranks, ranks.tensor)
        ]

        def pages_left(stage: Model) -> float:
            return (memory - held_bytes(stage)) / (
                stage.cache_layout(config.page_size).page_bytes + 1
            )

        model = min(stages, key=pages_left)
        cache = model.cache_layout(config.page_size)
        chunk = config.chunk_size or CHUNK_SIZES["cpu" if on_cpu else "cuda"]
        # An estimate of one step, the sampler, the CUDA context and a margin.
        vectors = STEP_VECTORS + DISPATCH_VECTORS * (ranks.data - 1)
        self.working_bytes = chunk * vectors * model.hidden_size * dtype.itemsize
        self.working_bytes += (config.max_seqs or MOST_SEQS) * model.vocab_size * 4
        if not on_cpu:
            self.working_bytes += (
                GPU_UNSEEN_BYTES + memory - int(memory * config.gpu_memory_utilization)
            )
        self.weight_bytes, self.state_bytes = held_bytes(model), cache.slot_bytes
        self.token_bytes = cache.page_bytes // cache.page_size
        self.request_bytes, self.moved_bytes = (
            x.pages_for(request_tokens) * x.page_bytes + x.slot_bytes for x in (cache, cache.whole)
        )

        left = memory - self.weight_bytes - self.working_bytes
        budget, sizes = min(left, CPU_CACHE_BYTES) if on_cpu else left, Sizes(0, 0, 0, 0, 0)
        self.obstacle: str | None = None  # why the request would not fit
        try:
            sizes = size_cache(config, cache, model.max_positions, budget)
            if request_tokens > sizes.max_model_len:
                self.obstacle = f"a request can have at most {sizes.max_model_len:,} tokens"
        except ConfigError as error:
            self.obstacle = str(error)
        pages, self.slots, _, self.snapshots, self.cache_bytes = sizes
        self.cache_tokens = pages * cache.page_size
        self.host_bytes = pages * cache.host_page_bytes  # besides `cache_bytes`
        if self.cache_bytes > left:
            self.obstacle = f"each rank is {(self.cache_bytes - left) / 2**30:,.2f} GiB short"


def _gpu_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory
    return H100_BYTES
