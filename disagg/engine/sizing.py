"""How much cache a worker gets."""

from typing import NamedTuple

from disagg.cache.parts import CacheLayout
from disagg.config import EngineConfig
from disagg.errors import ConfigError

MOST_SEQS = 256
STATE_SHARE = 0.3


class Sizes(NamedTuple):
    pages: int
    slots: int
    max_model_len: int


def size_cache(config: EngineConfig, layout: CacheLayout, positions: int, budget: int) -> Sizes:
    """`budget` bytes go to whatever the configuration leaves open."""
    context = config.max_model_len or positions
    if context > positions:
        raise ConfigError(f"--max-model-len {context} is past the model's {positions} positions")
    affordable = int(budget * STATE_SHARE) // max(layout.slot_bytes, 1)
    slots = config.max_seqs or max(1, min(MOST_SEQS, affordable))
    if config.cache_tokens:
        pages = layout.pages_for(config.cache_tokens)
    else:
        left = budget - slots * layout.slot_bytes
        pages = min(left // max(layout.page_bytes, 1), slots * layout.pages_for(context))
    if pages < 1:
        raise ConfigError(
            f"{max(budget, 0) >> 20} MiB is left for the cache, too little for {slots} requests: "
            "lower --max-seqs or --chunk-size, or set --cache-tokens"
        )
    capacity = pages * layout.page_size
    if config.max_model_len and context > capacity:
        raise ConfigError(
            f"--max-model-len {context} does not fit a cache of {capacity} tokens (--cache-tokens)"
        )
    return Sizes(pages, slots, min(context, capacity))
