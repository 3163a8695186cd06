"""How much cache a worker gets."""

from typing import NamedTuple

from disagg.cache.parts import CacheLayout
from disagg.config import EngineConfig
from disagg.errors import ConfigError

MOST_SEQS, MOST_CHECKPOINTS = 256, 4096
STATE_SHARE, CHECKPOINT_SHARE = 0.3, 0.2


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
    checkpoints = count_checkpoints(config, layout, budget)
    if config.cache_tokens:
        pages = layout.pages_for(config.cache_tokens)
    else:
        left = budget - (slots + checkpoints) * layout.slot_bytes
        pages = left // max(layout.page_bytes, 1)
        # More than this many whole contexts would only be memory lost.
        useful = slots if config.no_prefix_cache else slots + MOST_SEQS
        pages = min(pages, useful * layout.pages_for(context))
    if pages < 1:
        kept = f" and {checkpoints} checkpoints" if checkpoints else ""
        raise ConfigError(
            f"{max(budget, 0) >> 20} MiB is left for the cache, too little for {slots} requests"
            f"{kept}: lower --max-seqs, --state-checkpoints or --chunk-size, or set --cache-tokens"
        )
    capacity = pages * layout.page_size
    if config.max_model_len and context > capacity:
        raise ConfigError(
            f"--max-model-len {context} does not fit a cache of {capacity} tokens (--cache-tokens)"
        )
    return Sizes(pages, slots, min(context, capacity))


def count_checkpoints(config: EngineConfig, layout: CacheLayout, budget: int) -> int:
    if config.no_prefix_cache or not layout.slot_bytes:
        return 0
    if config.state_checkpoints is not None:
        return config.state_checkpoints
    # Each belongs to a page.
    most = layout.pages_for(config.cache_tokens) if config.cache_tokens else MOST_CHECKPOINTS
    return min(most, MOST_CHECKPOINTS, int(max(budget, 0) * CHECKPOINT_SHARE) // layout.slot_bytes)
