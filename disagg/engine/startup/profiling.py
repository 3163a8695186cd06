"""Memory profiling: what is left for the KV cache after the weights and the largest step."""

from typing import NamedTuple

import torch

from disagg.common.errors import ConfigError
from disagg.common.host_memory import available_memory
from disagg.engine.runner.piecewise_graphs import sizes_for
from disagg.engine.startup.warmup import warm_up
from disagg.kv_cache.parts import CacheLayout
from disagg.models.model import Model

CPU_CACHE_BYTES = 3 << 29
GPU_UNSEEN_BYTES = 2 << 30  # the CUDA context, graphs, transfer buffers, scratch at long contexts


class Budget(NamedTuple):
    cache_bytes: int
    step_bytes: int = 0


def measure_budget(
    model: Model, layout: CacheLayout, chunk: int, seqs: int, drafts: int, gpu_share: float
) -> Budget:
    """Measures the memory for the KV cache. On a GPU this is the warm-up too."""
    if model.device.type != "cuda":
        return Budget(CPU_CACHE_BYTES)
    step_bytes = _step_bytes(model, layout, chunk, seqs, drafts)
    # Graphs have memory of their own, which is no trifle once they verify draft tokens.
    graph_bytes = _step_bytes(model, layout, 1, seqs, drafts) if drafts else 0
    graph_bytes += step_bytes * min(chunk, max(sizes_for(model, chunk), default=0)) // chunk
    (free, total), held = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
    left = int(min(total * gpu_share - held, free)) - GPU_UNSEEN_BYTES
    return Budget(left - step_bytes - graph_bytes - seqs * model.vocab_size * 4, step_bytes)


def check_host_memory(nbytes: int) -> None:
    """Refuses a host cache larger than free memory: pinning it would get a process killed."""
    if nbytes > (available := available_memory()):
        raise ConfigError(
            f"--host-cache-gib: the cache needs {nbytes >> 20} MiB of this host's memory for each "
            f"decode rank, and {available >> 20} MiB is available"
        )


def _step_bytes(model: Model, layout: CacheLayout, chunk: int, seqs: int, drafts: int) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    warm_up(model, layout, chunk, seqs, drafts)
    torch.cuda.empty_cache()
    return torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
