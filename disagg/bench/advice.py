"""Advice on the number of prefill and decode workers, from a benchmark run's metrics."""

import math
from collections import defaultdict
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

# Queues grow without bound as prefill nears full use. Decode has no such cliff: its batch grows.
PREFILL_USE = 0.8

# (a role whose step seconds it counts, or "bytes"; a series' labels) -> value
Counters = dict[tuple[str, str], float]


def read_counters(metrics: str) -> Counters:
    counters = {}
    for family in text_string_to_metric_families(metrics):
        for name, labels, value, *_ in family.samples:
            if name == "disagg_step_seconds_sum":
                counters[labels["role"], repr(labels)] = value
            elif name == "disagg_kv_transfer_bytes_total":
                counters["bytes", repr(labels)] = value
    return counters


def advise(before: Counters, after: Counters, requests: int, rate: float) -> dict[str, Any] | str:
    """The workers for `rate` requests a second at the run's batch sizes, or why that is unknown."""
    if any(after.get(series, 0) < value for series, value in before.items()):
        return "a worker restarted or left during the run"
    each: dict[str, float] = defaultdict(float)
    for series, value in after.items():
        each[series[0]] += (value - before.get(series, 0)) / max(requests, 1)
    if not (requests and each["prefill"] and each["decode"]):
        return "the run did not keep both prefill and decode workers busy"
    prefill = each["prefill"] / PREFILL_USE
    return {
        "prefill_seconds_each": each["prefill"],
        "decode_seconds_each": each["decode"],
        "transfer_bytes_each": each["bytes"],
        "prefill_for_each_decode": prefill / each["decode"],
        "target_requests_per_s": rate,
        "prefill_workers": math.ceil(rate * prefill),
        "decode_workers": math.ceil(rate * each["decode"]),
        "network_gbit_per_s": rate * each["bytes"] * 8e-9,
    }
