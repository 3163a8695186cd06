"""Prometheus metrics. Each process has its own registry; the gateway serves them together."""

from collections.abc import Mapping, Sequence
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily

STAGES = ("tokenize", "queue", "prefill", "transfer", "decode")
OUTCOMES = ("stop", "length", "cancelled", "invalid", "refused", "error")
WORKER_STATES = ("starting", "ready", "draining", "failed", "unreachable")
ROW_SOURCES = ("device", "host")
Transport = Literal["grpc", "shm", "cuda_ipc"]
TransferFailure = Literal["corrupt", "mismatch", "refused", "stalled", "unreachable"]

_SECONDS = tuple(m * 10.0**e for e in range(-3, 3) for m in (1, 2.5, 5))


class GatewayMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def seconds(name: str, about: str, *labels: str) -> Histogram:
            return Histogram(name, about, labels, registry=registry, buckets=_SECONDS)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(name, about, labels, registry=registry)

        self.stages = seconds("disagg_stage_seconds", "Time of a request in each stage.", "stage")
        self.first_token = seconds(
            "disagg_time_to_first_token_seconds", "Time from arrival to the first token."
        )
        self.inter_token = seconds("disagg_inter_token_seconds", "Time between two tokens.")
        self.request = seconds("disagg_request_seconds", "Time from arrival to the last token.")
        self.requests = counter("disagg_requests_total", "Requests that ended.", "outcome")
        self.generated_tokens = counter("disagg_generated_tokens_total", "Tokens sent to clients.")
        self.prompt_tokens = counter(
            "disagg_prompt_tokens_total", "Prompt tokens, by where they were computed.", "source"
        )
        self.migrations = counter("disagg_migrations_total", "Requests moved after a failure.")
        self.worker_restarts = counter("disagg_worker_restarts_total", "Workers restarted.")
        self.ready = Gauge("disagg_gateway_ready", "1 while /ready is 200.", registry=registry)
        self.controller_connected = Gauge(
            "disagg_controller_connected", "1 while the controller is heard.", registry=registry
        )
        _start_at_zero(self.stages, STAGES)
        _start_at_zero(self.requests, OUTCOMES)
        _start_at_zero(self.prompt_tokens, ("cached", "transferred", "local"))


def fleet_metrics(states: Sequence[tuple[str, str]], wanted: Mapping[str, int]) -> list[Metric]:
    """Gauges of the number of workers, from each worker's (role, state)."""
    present = GaugeMetricFamily(
        "disagg_workers", "Workers in each state.", labels=["role", "state"]
    )
    asked = GaugeMetricFamily("disagg_workers_wanted", "Workers asked for.", labels=["role"])
    for role, count in sorted(wanted.items()):
        asked.add_metric([role], count)
        for state in WORKER_STATES:
            present.add_metric([role, state], states.count((role, state)))
    return [present, asked]


class WorkerMetrics:
    """A worker's metrics. The gateway adds the labels `role` and `worker`."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.transfer_bytes = Counter(
            "disagg_kv_transfer_bytes_total",
            "KV cache bytes received; senders do not count them.",
            ["transport"],
            registry=registry,
        )
        self.transfer_failures = Counter(
            "disagg_kv_transfer_failures_total",
            "KV transfers that failed.",
            ["reason"],
            registry=registry,
        )
        self.preemptions = Counter(
            "disagg_preemptions_total", "Requests that were preempted.", registry=registry
        )
        self.waiting = Gauge("disagg_requests_waiting", "Requests in the queue.", registry=registry)
        self.running = Gauge("disagg_requests_running", "Requests with cache.", registry=registry)
        self.cache_usage = Gauge(
            "disagg_cache_usage_ratio", "Share held by requests.", ["pool"], registry=registry
        )
        self.prefix_cache = Gauge(
            "disagg_prefix_cache_ratio",
            "Share that only the prefix cache keeps.",
            ["pool"],
            registry=registry,
        )
        self.step = Histogram(
            "disagg_step_seconds",
            "Time of an engine step; one with any prompt tokens counts as prefill.",
            ["phase"],
            registry=registry,
            buckets=_SECONDS,
        )
        self.acceptance = Histogram(
            "disagg_acceptance_length",
            "Tokens that a request got from a speculative decoding step.",
            registry=registry,
            buckets=range(1, 10),
        )
        self.selected_rows = Counter(
            "disagg_host_cache_rows_total",
            "Latents that decoding selected, by where they were found.",
            ["source"],
            registry=registry,
        )
        _start_at_zero(self.selected_rows, ROW_SOURCES)
        _start_at_zero(self.step, ("prefill", "decode"))
        _start_at_zero(self.transfer_bytes, get_args(Transport))
        _start_at_zero(self.transfer_failures, get_args(TransferFailure))


def _start_at_zero(metric: Counter | Histogram, labels: tuple[str, ...]) -> None:
    """Creates each labelled series, since rate() misses one that first appears at 1."""
    for label in labels:
        metric.labels(label)
