"""The memory plan of `--dry-run`: what a rank would hold, from config.json alone."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import psutil
import torch

from disagg.common.errors import ConfigError
from disagg.common.settings import EngineConfig
from disagg.distributed.tensor_parallel import Ranks
from disagg.engine.startup.builder import CHUNK_SIZES, choose_dtype, model_settings
from disagg.engine.startup.profiling import CPU_CACHE_BYTES, GPU_UNSEEN_BYTES, GPU_USABLE
from disagg.engine.startup.sizing import MOST_SEQS, Sizes, size_cache
from disagg.models.footprint import held_bytes, outline_model

H100_BYTES = 79 << 30
# A worker measures its largest step. This allowance stands in for that: for each token of a chunk,
# room for so many vectors of the hidden size.
STEP_VECTORS = 64


class MemoryPlan(NamedTuple):
    """A worker's predicted memory use. Bytes are one rank's, except for `moved_bytes`."""

    dtype: torch.dtype
    memory_bytes: int
    weight_bytes: int
    working_bytes: int  # an estimate: one step, the sampler, the CUDA context and a margin
    token_bytes: int  # of paged cache
    state_bytes: int  # of one request
    request_bytes: int  # its pages and its state
    moved_bytes: int  # what all ranks together receive of it, with replicated parts once
    cache_bytes: int
    cache_tokens: int
    slots: int
    snapshots: int  # states that the prefix cache may keep
    obstacle: str | None  # why the request would not fit
    host_bytes: int  # of the cache, besides `cache_bytes`


def plan_memory(
    document: Mapping[str, Any],
    config: EngineConfig,
    request_tokens: int,
    *,
    ranks: int = 1,
    memory_bytes: int | None = None,
) -> MemoryPlan:
    """Plans for a GPU of `memory_bytes` to each rank, unless the device is `cpu`."""
    on_cpu = config.device == "cpu"
    model = outline_model(
        document,
        choose_dtype(config.dtype, on_cpu, document),
        ranks=Ranks(0, ranks),
        **model_settings(config),
    )
    layout, weights = model.cache_layout(config.page_size), held_bytes(model)
    whole = model.cache_layout(config.page_size, whole=True)
    memory = memory_bytes or (psutil.virtual_memory().total // ranks if on_cpu else _gpu_bytes())
    chunk = config.chunk_size or CHUNK_SIZES["cpu" if on_cpu else "cuda"]
    working = chunk * STEP_VECTORS * model.hidden_size * model.dtype.itemsize
    working += (config.max_seqs or MOST_SEQS) * model.vocab_size * 4
    if not on_cpu:
        working += GPU_UNSEEN_BYTES + memory - int(memory * GPU_USABLE)
    left, request_pages = memory - weights - working, layout.pages_for(request_tokens)

    budget = min(left, CPU_CACHE_BYTES) if on_cpu else left
    sizes, obstacle = Sizes(0, 0, 0, 0, 0), None
    try:
        sizes = size_cache(config, layout, model.max_positions, budget)
        if request_tokens > sizes.max_model_len:
            obstacle = f"a request can have at most {sizes.max_model_len:,} tokens"
    except ConfigError as error:
        obstacle = str(error)
    pages, slots, _, snapshots, cache = sizes
    if cache > left:
        obstacle = f"each rank is {(cache - left) / 2**30:,.2f} GiB short"
    return MemoryPlan(
        model.dtype,
        memory,
        weights,
        working,
        layout.page_bytes // layout.page_size,
        layout.slot_bytes,
        request_pages * layout.page_bytes + layout.slot_bytes,
        request_pages * whole.page_bytes + whole.slot_bytes,
        cache,
        pages * layout.page_size,
        slots,
        snapshots,
        obstacle,
        pages * layout.host_page_bytes,
    )


def _gpu_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(0).total_memory
    return H100_BYTES
