"""Writes the dashboards, which are kept in the chart: `make dashboards`."""

import json
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = Path(__file__).parent / "dashboards"


class Panel(NamedTuple):
    title: str
    unit: str
    queries: dict[str, str]  # by legend


def series(name: str, where: str = "") -> str:
    return f'disagg_{name}{{job="$job"{where and ", " + where}}}'


def rate(name: str, where: str = "", by: str = "") -> str:
    return f"sum by ({by}) (rate({series(name, where)}[$__rate_interval]))"


def legend(by: str) -> str:
    return " ".join("{{" + label + "}}" for label in by.split(", "))


def level(title: str, unit: str, name: str, where: str, by: str) -> Panel:
    return Panel(title, unit, {legend(by): f"sum by ({by}) ({series(name, where)})"})


def flow(title: str, unit: str, name: str, where: str, by: str) -> Panel:
    return Panel(title, unit, {legend(by): rate(name, where, by)})


def mean(title: str, unit: str, name: str, where: str, by: str) -> Panel:
    """A panel of a histogram's mean."""
    total, count = (rate(f"{name}_{part}", where, by) for part in ("sum", "count"))
    return Panel(title, unit, {legend(by): f"{total} / {count}"})


def latency(title: str, name: str, where: str = "") -> Panel:
    buckets = rate(f"{name}_bucket", where, "le")
    return Panel(
        title, "s", {f"p{p}": f"histogram_quantile(0.{p}, {buckets})" for p in (50, 95, 99)}
    )


def stage(name: str) -> Panel:
    return latency(f"Time in the {name} stage", "stage_seconds", f'stage="{name}"')


def workers(role: str) -> list[Panel]:
    own = f'role="{role}"'
    return [
        latency("Step time", "step_seconds", f'{own}, phase="{role}"'),
        flow("Share of the time in steps", "percentunit", "step_seconds_sum", own, "worker"),
        level("Requests waiting", "short", "requests_waiting", own, "worker"),
        level("Requests running", "short", "requests_running", own, "worker"),
        level("Cache held by requests", "percentunit", "cache_usage_ratio", own, "worker, pool"),
        level("Cache kept for prefixes", "percentunit", "prefix_cache_ratio", own, "worker, pool"),
    ]


FIRST_TOKEN = latency("Time to first token", "time_to_first_token_seconds")
BETWEEN_TOKENS = latency("Time between tokens", "inter_token_seconds")
PROMPTS = flow("Prompt tokens a second", "short", "prompt_tokens_total", "", "source")
OUTPUT = Panel("Generated tokens a second", "short", {"tokens": rate("generated_tokens_total")})
REQUESTS = flow("Requests", "reqps", "requests_total", "", "outcome")
BANDWIDTH = flow("Transfer bandwidth", "Bps", "kv_transfer_bytes_total", "", "transport")
PREFIX_HITS = Panel(
    "Prompt tokens found in the prefix cache",
    "percentunit",
    {"hits": rate("prompt_tokens_total", 'source="cached"') + " / " + rate("prompt_tokens_total")},
)
FAILURES = Panel(
    "Failures",
    "ops",
    {
        "requests failed": rate("requests_total", 'outcome="error"'),
        "requests moved": rate("migrations_total"),
        "KV transfers failed": rate("kv_transfer_failures_total"),
        "workers restarted": rate("worker_restarts_total"),
    },
)
WORKERS = Panel(
    "Workers",
    "short",
    {
        "{{role}} ready": "sum by (role) ({})".format(series("workers", 'state="ready"')),
        "{{role}} wanted": f"sum by (role) ({series('workers_wanted')})",
    },
)
BYTES_A_TOKEN = " / ".join(
    (rate("kv_transfer_bytes_total"), rate("prompt_tokens_total", 'source="transferred"'))
)
DECODERS = 'role="decode"'
HOST_CACHE_HITS = " / ".join(
    rate("host_cache_rows_total", where, "worker")
    for where in (f'{DECODERS}, source="device"', DECODERS)
)
PREFIX_ROW = [
    flow("Prefix hits by tier, in tokens", "short", "prefix_hit_tokens_total", "", "tier"),
    flow("Prefix misses by reason, in tokens", "short", "prefix_miss_tokens_total", "", "reason"),
    level("Prefix cache by tier", "bytes", "prefix_cache_bytes", "", "tier"),
]

DASHBOARDS = {
    "overview": [
        REQUESTS,
        OUTPUT,
        WORKERS,
        FIRST_TOKEN,
        BETWEEN_TOKENS,
        mean("Mean time in each stage", "s", "stage_seconds", "", "stage"),
        level("Requests waiting", "short", "requests_waiting", "", "role"),
        level("Cache held by requests", "percentunit", "cache_usage_ratio", "", "worker, pool"),
        PREFIX_HITS,
        BANDWIDTH,
        FAILURES,
        latency("Whole requests", "request_seconds"),
        *PREFIX_ROW,
    ],
    "gateway": [
        stage("tokenize"),
        stage("queue"),
        REQUESTS,
        flow("Requests by gateway", "reqps", "requests_total", "", "instance"),
        level("Ready", "short", "gateway_ready", "", "instance"),
        level("Hears the controller", "short", "controller_connected", "", "instance"),
    ],
    "prefill": [stage("prefill"), PROMPTS, PREFIX_HITS, *workers("prefill")],
    "transfer": [
        stage("transfer"),
        BANDWIDTH,
        flow("Bandwidth by receiver", "Bps", "kv_transfer_bytes_total", DECODERS, "worker"),
        Panel("Bytes moved for each prompt token", "bytes", {"bytes": BYTES_A_TOKEN}),
        flow(
            "Copies of the prefix cache", "Bps", "prefix_copied_bytes_total", "", "tier, direction"
        ),
        flow("Failed KV transfers", "ops", "kv_transfer_failures_total", "", "reason"),
        PROMPTS,
    ],
    "decode": [
        stage("decode"),
        BETWEEN_TOKENS,
        OUTPUT,
        *workers("decode"),
        flow("Preemptions", "ops", "preemptions_total", DECODERS, "worker"),
        flow(
            "Tokens recomputed after them", "short", "recomputed_tokens_total", DECODERS, "worker"
        ),
        FAILURES,
        mean("Acceptance length of drafts", "short", "acceptance_length", DECODERS, "worker"),
        Panel("Host cache's hit rate", "percentunit", {legend("worker"): HOST_CACHE_HITS}),
    ],
}
SOURCE = {"type": "prometheus", "uid": "${datasource}"}


def panel(number: int, title: str, unit: str, queries: dict[str, str]) -> dict[str, Any]:
    return {
        "id": number + 1,
        "type": "timeseries",
        "title": title,
        "datasource": SOURCE,
        "gridPos": {"x": 8 * (number % 3), "y": 8 * (number // 3), "w": 8, "h": 8},
        "fieldConfig": {"defaults": {"unit": unit, "min": 0}, "overrides": []},
        "targets": [
            {"refId": letter, "expr": query, "legendFormat": name}
            for letter, (name, query) in zip("ABCD", queries.items(), strict=False)
        ],
    }


def dashboard(name: str) -> str:
    source = {"name": "datasource", "label": "Source", "type": "datasource", "query": "prometheus"}
    job = {"name": "job", "label": "Fleet", "type": "query", "datasource": SOURCE, "refresh": 2}
    job["query"] = "label_values(disagg_gateway_ready, job)"
    others = {"type": "dashboards", "tags": ["disagg"], "includeVars": True, "keepTime": True}
    document = {
        "uid": f"disagg-{name}",
        "title": f"disagg: {name}",
        "tags": ["disagg"],
        "schemaVersion": 39,
        "time": {"from": "now-1h", "to": "now"},
        "refresh": "30s",
        "graphTooltip": 1,
        "links": [others],
        "templating": {"list": [source, job]},
        "panels": [panel(number, *each) for number, each in enumerate(DASHBOARDS[name])],
    }
    return json.dumps(document, indent=1) + "\n"


if __name__ == "__main__":
    for name in DASHBOARDS:
        (FOLDER / f"disagg-{name}.json").write_text(dashboard(name))
