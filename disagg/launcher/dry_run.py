"""`disagg serve --dry-run`: each rank's memory plan, from the model's config.json alone."""

import math
from dataclasses import replace
from functools import cache

from disagg.common import hub
from disagg.common.errors import ConfigError
from disagg.common.layout import Layout
from disagg.common.overlay import with_overrides
from disagg.common.settings import ROLES, ServeConfig
from disagg.engine.startup.memory_plan import MemoryPlan
from disagg.models.loader import read_family

REQUEST_TOKENS = 8192


def dry_run(
    config: ServeConfig,
    *,
    request_tokens: int | None = None,
    gpu_memory_gib: float | None = None,
) -> bool:
    """Prints the memory plan, and returns whether a request of this length fits on every worker.
    The request is by default of 8,192 tokens, or the longest allowed if that is less. The memory is
    by default this machine's GPU's, or else an H100's."""
    if request_tokens is not None and request_tokens < 1:
        raise ConfigError(f"--request-tokens must be at least 1, not {request_tokens}")
    if gpu_memory_gib is not None and not 0 < gpu_memory_gib < math.inf:
        raise ConfigError(f"--gpu-memory must be a positive number of GiB, not {gpu_memory_gib}")
    document = with_overrides(
        hub.read_config(config.model, config.revision, config.download_dir), config.hf_overrides
    )
    positions = read_family(document)[1].count("max_position_embeddings")
    tokens = request_tokens or min(REQUEST_TOKENS, config.max_model_len or positions)
    memory = math.ceil(gpu_memory_gib * 2**30) if gpu_memory_gib else None

    @cache
    def plan(layout: Layout, host_cache_gib: int | None) -> MemoryPlan:
        settings = replace(config, host_cache_gib=host_cache_gib)
        return MemoryPlan(document, settings, tokens, layout, memory)

    plans = {
        role: plan(config.layout(role), config.host_cache_gib if role == "decode" else None)
        for role in filter(config.workers, ROLES)
    }
    for role, each in plans.items():
        print(f"{role}: workers {config.workers(role)}, ranks in each {config.ranks(role)}")
        _describe(each, tokens)
    moved = plans["decode"].moved_bytes if config.workers("prefill") else 0
    print(f"a prompt of {tokens:,} tokens moves {_size(moved)}")
    return not any(each.obstacle for each in plans.values())


def _describe(plan: MemoryPlan, tokens: int) -> None:
    dtype = str(plan.dtype).removeprefix("torch.")
    rows = {
        "memory": _size(plan.memory_bytes),
        "weights": f"{_size(plan.weight_bytes)}, computing in {dtype}",
        "activations": f"{_size(plan.working_bytes)}, estimated",
        "KV cache a token": _size(plan.token_bytes),
        "state a request": _size(plan.state_bytes),
        f"{tokens:,} tokens": _size(plan.request_bytes),
        "cache and state": f"{_size(plan.cache_bytes)}, "
        f"for {plan.cache_tokens:,} tokens, {plan.slots} requests "
        f"and {plan.snapshots} state snapshots",
    }
    if plan.host_bytes:
        rows["host memory"] = _size(plan.host_bytes)
    print("  on each rank:")
    for name, value in rows.items():
        print(f"    {name:18}{value}")
    print(f"  does not fit: {plan.obstacle}" if plan.obstacle else "  fits")


def _size(count: int) -> str:
    power = min(3, max(count.bit_length() - 1, 0) // 10)
    if not power:
        return f"{count:,} bytes"
    return f"{count / 1024**power:,.1f} {'KMG'[power - 1]}iB ({count:,} bytes)"
