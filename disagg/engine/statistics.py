"""The engine's metrics: queue lengths, KV cache usage and step times."""

import time
from functools import partial

from disagg.common.metrics import ROW_SOURCES
from disagg.engine.runner.model_runner import ModelRunner
from disagg.engine.scheduler.scheduler import Scheduler
from disagg.engine.scheduler.tiers import Tier
from disagg.kv_cache.shared_allocator import SharedAllocator


class Statistics:
    def __init__(self, runner: ModelRunner, scheduler: Scheduler) -> None:
        self._runner, self._last_read, self._rows_counted = runner, 0.0, [0, 0]
        self.metrics = metrics = scheduler.metrics
        metrics.waiting.set_function(lambda: len(scheduler.waiting))
        metrics.running.set_function(lambda: len(scheduler.admitted))
        usage, pages, slots = metrics.cache_usage, scheduler.pages, scheduler.slots
        usage.labels("pages").set_function(lambda: pages.in_use / pages.capacity)
        usage.labels("slots").set_function(lambda: slots.in_use / slots.capacity)
        if prefixes := scheduler.prefixes:
            for name, pool in (("pages", pages), ("checkpoints", prefixes.snapshots)):
                metrics.prefix_cache.labels(name).set_function(partial(_kept_share, pool))
            for tier in Tier:
                metrics.prefix_bytes.labels(tier.label).set_function(
                    partial(prefixes.tiers.nbytes, tier)
                )

    def end_step(self, launched_at: float, only_decoded: bool) -> float:
        """Records a step that was just collected. Returns its seconds, less any behind the last."""
        began, self._last_read = max(launched_at, self._last_read), time.perf_counter()
        seconds = self._last_read - began
        self.metrics.step.labels("decode" if only_decoded else "prefill").observe(seconds)
        if self._runner.cache.device_buffer:
            before, self._rows_counted = self._rows_counted, self._runner.rows_selected.tolist()
            for source, old, new in zip(ROW_SOURCES, before, self._rows_counted, strict=True):
                self.metrics.selected_rows.labels(source).inc(new - old)
        return seconds


def _kept_share(pool: SharedAllocator) -> float:
    return pool.kept / max(pool.capacity, 1)
