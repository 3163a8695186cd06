"""The memory plan of `--dry-run`: what a rank would hold, from config.json alone."""

from collections.abc import Mapping
from typing import Any

import psutil

from disagg.common.errors import ConfigError
from disagg.common.layout import Layout
from disagg.common.settings import EngineConfig
from disagg.distributed.tensor_parallel import Ranks
from disagg.engine.startup.builder import CHUNK_SIZES, choose_dtype, model_settings
from disagg.engine.startup.profiling import CPU_CACHE_BYTES, GPU_UNSEEN_BYTES
from disagg.engine.startup.sizing import MOST_SEQS, Sizes, size_cache
from disagg.models.footprint import Stage, outline_model, outline_stages
from disagg.models.model import Model

H100_BYTES = 79 << 30
# A worker measures its largest step. This allowance stands in for that: for each token of a chunk,
# room for so many vectors of the hidden size.
STEP_VECTORS = 64
DISPATCH_VECTORS = 3  # more for each other data-parallel group: its tokens, and their outputs twice


def outline_rank(document: Mapping[str, Any], config: EngineConfig, layout: Layout) -> Model:
    """The last rank's part of every layer, whatever its stage. No rank has more experts."""
    dtype = choose_dtype(config.dtype, config.device == "cpu", document)
    layout = layout._replace(pipeline=1)
    ranks = Ranks.of(layout, layout.ranks - 1)
    return outline_model(document, dtype, ranks=ranks, **model_settings(config))


class MemoryPlan:
    """A worker's predicted memory use, with `memory_bytes` of a GPU to each rank unless the device
    is `cpu`. Bytes are those of one rank of the most loaded pipeline stage, except for
    `moved_bytes`. `cache_tokens` and `slots` are those of one data-parallel group. A caller that
    has the `outline_rank` already may give it as `model`."""

    def __init__(
        self,
        document: Mapping[str, Any],
        config: EngineConfig,
        request_tokens: int,
        layout: Layout | None = None,
        memory_bytes: int | None = None,
        model: Model | None = None,
    ) -> None:
        on_cpu = config.device == "cpu"
        self.layout = layout = layout or Layout()
        default = psutil.virtual_memory().total // layout.ranks if on_cpu else H100_BYTES
        self.memory_bytes = memory = memory_bytes or default
        model = model or outline_rank(document, config, layout)
        self.dtype, positions = model.dtype, model.max_positions
        self.stages = outline_stages(model, layout.pipeline, config.page_size)
        self.chunk_size = config.chunk_size or CHUNK_SIZES["cpu" if on_cpu else "cuda"]
        # An estimate of one step, the sampler, the CUDA context and a margin.
        vectors = STEP_VECTORS + DISPATCH_VECTORS * (layout.data - 1)
        self.working_bytes = self.chunk_size * vectors * model.hidden_size * model.dtype.itemsize
        self.working_bytes += (config.max_seqs or MOST_SEQS) * model.vocab_size * 4
        if not on_cpu:
            self.working_bytes += (
                GPU_UNSEEN_BYTES + memory - int(memory * config.gpu_memory_utilization)
            )

        def size(stage: Stage) -> tuple[Sizes, str | None]:
            left = memory - stage.weight_bytes - self.working_bytes
            budget, obstacle = min(left, CPU_CACHE_BYTES) if on_cpu else left, None
            try:
                sizes = size_cache(config, stage.cache, positions, budget)
                if request_tokens > sizes.max_model_len:
                    obstacle = f"a request can have at most {sizes.max_model_len:,} tokens"
            except ConfigError as error:
                sizes, obstacle = Sizes(0, 0, 0, 0, 0), str(error)
            if sizes.device_bytes > left:
                obstacle = f"each rank is {(sizes.device_bytes - left) / 2**30:,.2f} GiB short"
            return sizes, obstacle

        sized = [(stage, *size(stage)) for stage in self.stages]
        stage, sizes, obstacle = min(
            sized, key=lambda s: (not s[2], s[1].pages, -s[0].weight_bytes)
        )
        self.obstacle = obstacle  # why the request would not fit
        cache, self.weight_bytes = stage.cache, stage.weight_bytes
        self.token_bytes, self.state_bytes = cache.page_bytes // cache.page_size, cache.slot_bytes
        self.request_bytes, self.moved_bytes = (
            x.pages_for(request_tokens) * x.page_bytes + x.slot_bytes for x in (cache, cache.whole)
        )
        # As in a worker, every stage takes the least of each size.
        least = Sizes(*map(min, zip(*(each for _, each, _ in sized), strict=True)))
        self.slots, self.snapshots = least.slots, least.snapshots
        self.cache_tokens, self.cache_bytes = least.pages * cache.page_size, sizes.device_bytes
        self.host_bytes = least.pages * cache.host_page_bytes  # besides `cache_bytes`
