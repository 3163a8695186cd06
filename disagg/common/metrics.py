"""Prometheus metrics. Each process has its own registry; the gateway serves them together."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Literal, TypeVar, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily

STAGES = ("tokenize", "queue", "prefill", "transfer", "decode")
OUTCOMES = ("stop", "length", "cancelled", "invalid", "refused", "error")
WORKER_STATES = ("starting", "ready", "draining", "failed", "unreachable")
ROW_SOURCES = ("device", "host")
TIERS = ("device", "host", "disk")
MISS_REASONS = ("new", "evicted", "no_snapshot", "slower", "damaged", "logprobs")
Transport = Literal["grpc", "shm", "cuda_ipc", "nixl"]
TransferFailure = Literal["corrupt", "mismatch", "refused", "stalled", "unreachable"]

M = TypeVar("M", bound=Counter | Gauge | Histogram)
_SOURCES = ("cached", "transferred", "local")
_Seconds = partial(Histogram, buckets=[m * 10.0**e for e in range(-3, 3) for m in (1, 2.5, 5)])
_Tokens = partial(Histogram, buckets=range(1, 10))


class _Metrics:
    """Metrics in a registry of their own, whose names all begin with `disagg_`."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()

    def _add(self, kind: Callable[..., M], name: str, about: str, **labels: Sequence[str]) -> M:
        """Each label's values start at 0, since rate() misses a series that first appears at 1."""
        metric = kind(name, about, list(labels), namespace="disagg", registry=self.registry)
        for values in product(*labels.values()) if labels else ():
            metric.labels(*values)
        return metric


class GatewayMetrics(_Metrics):
    def __init__(self) -> None:
        super().__init__()
        add = self._add
        self.stages = add(_Seconds, "stage_seconds", "A request's time by stage.", stage=STAGES)
        self.first_token = add(_Seconds, "time_to_first_token_seconds", "Time to first token.")
        self.inter_token = add(_Seconds, "inter_token_seconds", "Inter-token latency.")
        self.request = add(_Seconds, "request_seconds", "Time from arrival to the last token.")
        self.requests = add(Counter, "requests_total", "Requests that ended.", outcome=OUTCOMES)
        self.generated_tokens = add(Counter, "generated_tokens_total", "Tokens sent to clients.")
        self.prompt_tokens = add(Counter, "prompt_tokens_total", "Prompt tokens.", source=_SOURCES)
        self.migrations = add(Counter, "migrations_total", "Requests moved after a failure.")
        self.worker_restarts = add(Counter, "worker_restarts_total", "Workers restarted.")
        self.ready = add(Gauge, "gateway_ready", "1 while /ready is 200.")
        self.controller_connected = add(Gauge, "controller_connected", "1 while it is reachable.")


def fleet_metrics(states: Sequence[tuple[str, str]], wanted: Mapping[str, int]) -> list[Metric]:
    """Gauges of the number of workers, from each worker's (role, state)."""
    present = GaugeMetricFamily("disagg_workers", "Workers by state.", labels=["role", "state"])
    asked = GaugeMetricFamily("disagg_workers_wanted", "Workers asked for.", labels=["role"])
    for role, count in sorted(wanted.items()):
        asked.add_metric([role], count)
        for state in WORKER_STATES:
            present.add_metric([role, state], states.count((role, state)))
    return [present, asked]


class WorkerMetrics(_Metrics):
    """A worker's metrics. The gateway adds the labels `role` and `worker`."""

    def __init__(self) -> None:
        super().__init__()
        add, transports, reasons = self._add, get_args(Transport), get_args(TransferFailure)
        self.transfer_bytes = add(
            Counter, "kv_transfer_bytes_total", "KV cache bytes received.", transport=transports
        )
        self.transfer_failures = add(
            Counter, "kv_transfer_failures_total", "KV transfers that failed.", reason=reasons
        )
        self.preemptions = add(Counter, "preemptions_total", "Requests that were preempted.")
        self.recomputed = add(
            Counter, "recomputed_tokens_total", "Tokens computed again after a preemption."
        )
        self.prefix_hits = add(
            Counter, "prefix_hit_tokens_total", "Prompt tokens reused.", tier=(*TIERS, "peer")
        )
        self.prefix_misses = add(
            Counter, "prefix_miss_tokens_total", "Prompt tokens computed.", reason=MISS_REASONS
        )
        self.prefix_bytes = add(Gauge, "prefix_cache_bytes", "Bytes cached, a rank.", tier=TIERS)
        self.prefix_copies = add(
            Counter, "prefix_copied_bytes_total", "Bytes stored in a tier or loaded, a rank.",
            tier=(*TIERS[1:], "peer"), direction=("store", "load"),
        )  # fmt: skip
        self.waiting = add(Gauge, "requests_waiting", "Requests in the queue.")
        self.running = add(Gauge, "requests_running", "Requests with KV cache.")
        self.cache_usage = add(Gauge, "cache_usage_ratio", "Share held by requests.", pool=())
        self.prefix_cache = add(Gauge, "prefix_cache_ratio", "Share kept for reuse.", pool=())
        self.step = add(_Seconds, "step_seconds", "Step time.", phase=("prefill", "decode"))
        self.acceptance = add(_Tokens, "acceptance_length", "Tokens from a speculative step.")
        self.selected_rows = add(
            Counter, "host_cache_rows_total", "Latents that decoding selected.", source=ROW_SOURCES
        )
