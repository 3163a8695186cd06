"""Divides the KV cache's memory between pages, request slots and state snapshots."""

from typing import NamedTuple

import torch

from disagg.common.errors import ConfigError
from disagg.common.settings import EngineConfig
from disagg.engine.plan import draft_room, most_drafts
from disagg.kv_cache.host import DeviceBuffer
from disagg.kv_cache.parts import CacheLayout
from disagg.kv_cache.uncommitted import UncommittedTokens

MOST_SEQS, MOST_SNAPSHOTS = 256, 4096
# Of the budget. Slots get more when each has a device buffer, and pages are the smaller for it.
STATE_SHARE, HOST_CACHE_SHARE, SNAPSHOT_SHARE = 0.3, 0.4, 0.2


class Sizes(NamedTuple):
    pages: int
    slots: int
    max_model_len: int
    snapshots: int
    device_bytes: int


def size_cache(config: EngineConfig, layout: CacheLayout, positions: int, budget: int) -> Sizes:
    """Gives `budget` bytes of the device to whatever sizes the settings leave open."""
    drafts = most_drafts(config.speculative_tokens)
    context, room = config.max_model_len or positions, draft_room(drafts)
    if context > positions:
        raise ConfigError(f"--max-model-len {context} is past the model's {positions} positions")
    slot_bytes, share, taken = layout.slot_bytes, STATE_SHARE, 0
    one_slot = 1, 1 + drafts, torch.device("meta")
    if drafts:
        slot_bytes += UncommittedTokens(layout, *one_slot).nbytes
    if part := layout.on_host:
        slot_bytes += DeviceBuffer(part, *one_slot).nbytes
        share = HOST_CACHE_SHARE
        taken = layout.pages_for(context) * part.unit_bytes  # a chunk's context
    slots = config.max_seqs or max(1, min(MOST_SEQS, int(budget * share) // max(slot_bytes, 1)))
    snapshots = _count_snapshots(config, layout, budget)
    taken += slots * slot_bytes + snapshots * layout.slot_bytes
    page_bytes = layout.page_bytes - layout.host_page_bytes
    if config.cache_tokens:
        pages = layout.pages_for(config.cache_tokens)
    else:
        # More than this many whole contexts would only be memory lost.
        useful = slots if config.no_prefix_cache else slots + MOST_SEQS
        pages = min(
            (budget - taken) // max(page_bytes, 1), useful * layout.pages_for(context + room)
        )
    if layout.on_host:
        pages = _within_host(config, layout, pages)
    if (capacity := pages * layout.page_size - room) < 1:
        kept = f" and {snapshots} snapshots" if snapshots else ""
        raise ConfigError(
            f"{max(budget, 0) >> 20} MiB is left for the cache, too little for {slots} requests"
            f"{kept}: lower --max-seqs, --state-checkpoints or --chunk-size, or set --cache-tokens"
        )
    if config.max_model_len and context > capacity:
        raise ConfigError(
            f"--max-model-len {context} does not fit a cache of {capacity} tokens (--cache-tokens)"
        )
    return Sizes(pages, slots, min(context, capacity), snapshots, taken + pages * page_bytes)


def _within_host(config: EngineConfig, layout: CacheLayout, pages: int) -> int:
    most = ((config.host_cache_gib or 0) << 30) // layout.host_page_bytes
    if config.cache_tokens and pages > most:
        raise ConfigError(
            f"--host-cache-gib {config.host_cache_gib} holds {most * layout.page_size} tokens, "
            f"fewer than --cache-tokens {config.cache_tokens}"
        )
    return min(pages, most)


def _count_snapshots(config: EngineConfig, layout: CacheLayout, budget: int) -> int:
    if config.no_prefix_cache or not layout.whole.slot_bytes:
        return 0
    if config.state_checkpoints is not None:
        return config.state_checkpoints
    # Each belongs to a page.
    most = layout.pages_for(config.cache_tokens) if config.cache_tokens else MOST_SNAPSHOTS
    fitting = int(max(budget, 0) * SNAPSHOT_SHARE) // max(layout.slot_bytes, 1)
    return min(most, MOST_SNAPSHOTS, fitting)
