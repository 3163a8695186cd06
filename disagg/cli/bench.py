"""`disagg bench`."""

import json
import math
import random
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import rich
from rich.table import Table
from typer import Exit, Option

from disagg.bench.load import Workload
from disagg.bench.run import check_outputs, run_benchmark
from disagg.bench.summary import Targets
from disagg.cli import options
from disagg.cli.address import grpc_target
from disagg.client import AsyncClient
from disagg.launcher.admin_client import GatewayHttp

DEFAULT_CONCURRENCY = 16


def _count(text: str, least: int = 1) -> Any:
    return Option(min=least, help=text)


def bench(
    address: options.AnyAddress = None,
    http_address: Annotated[
        str | None, Option(help="Where to read metrics, for advice. Default: an HTTP --address.")
    ] = None,
    requests: Annotated[int, _count("Conversations to send.")] = 64,
    concurrency: Annotated[
        int | None, _count("Most at once. Default: 16; none with --rate.")
    ] = None,
    rate: Annotated[float | None, Option(help="Poisson arrivals, a second.")] = None,
    input_tokens: Annotated[int, _count("Prompt tokens of a first turn.")] = 1024,
    output_tokens: Annotated[int, _count("Tokens of every reply.")] = 128,
    shared_prefix: Annotated[int, _count("Leading input tokens common to all.", 0)] = 0,
    turns: Annotated[int, _count("Requests in a conversation.")] = 1,
    turn_tokens: Annotated[int, _count("New input tokens of a later turn.")] = 128,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, Option(help="Default: a new one, so no prompt repeats.")] = None,
    first_token_ms: Annotated[float, Option(help="Goodput's limit on TTFT.")] = math.inf,
    inter_token_ms: Annotated[float, Option(help="Goodput's limit on mean ITL.")] = math.inf,
    target_rate: Annotated[
        float | None, Option(help="Requests a second to advise for. Default: the run's.")
    ] = None,
    json_file: Annotated[Path | None, Option("--json", help="Write the figures here.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the run to this PNG, SVG or PDF.")] = None,
    api_key: options.ApiKey = None,
    tls: options.Tls = False,
    tls_ca: options.TlsCa = None,
) -> None:
    """Load a running service with random prompts, and report its latency and throughput."""
    workload = Workload(
        requests, concurrency or (None if rate else DEFAULT_CONCURRENCY), rate, input_tokens,
        output_tokens, shared_prefix, turns, turn_tokens, temperature,
        random.getrandbits(32) if seed is None else seed,
    )  # fmt: skip
    check_outputs(json_file, plot)
    address, trust, http = grpc_target(address, tls, tls_ca)
    connect = partial(AsyncClient, address, api_key=api_key, tls=trust)
    http = GatewayHttp(http_address, tls_ca) if http_address else http
    metrics = http.metrics if http else None
    targets = Targets(first_token_ms, inter_token_ms)
    timings, figures = run_benchmark(connect, address, metrics, workload, targets, target_rate)
    _show(figures)
    if json_file:
        json_file.write_text(json.dumps({"workload": asdict(workload)} | figures, indent=1))
    if plot and figures["completed"]:
        from disagg.bench.plot import save_plot

        save_plot(timings, plot)
    if figures["errors"]:
        raise Exit(1)


def _show(figures: dict[str, Any]) -> None:
    print(
        "{completed} requests in {seconds:.1f} s: {requests_per_s:.2f} a second, of which "
        "{good_requests_per_s:.2f} good\n{input_tokens_per_s:.0f} tokens a second in, and "
        "{output_tokens_per_s:.0f} out".format(**figures)
    )
    table = Table("ms", "mean", "p50", "p90", "p99", "max", box=None)
    stages = {f"stage: {name}": statistics for name, statistics in figures["stage_ms"].items()}
    for name, statistics in (figures["latency_ms"] | stages).items():
        if statistics:
            table.add_row(name.replace("_", " "), *(f"{ms:.1f}" for ms in statistics.values()))
    rich.print(table)
    for error, count in figures["errors"].items():
        print(f"{count} failed with {error}")
    if isinstance(advice := figures["advice"], str):
        print(f"No advice on the fleet's size: {advice}.")
    else:
        print(
            "Use {prefill_for_each_decode:.2f} prefill workers for each decode worker. For "
            "{target_requests_per_s:.2f} requests a second: --prefill {prefill_workers} --decode "
            "{decode_workers}, and {network_gbit_per_s:.3g} Gbit/s between them.".format(**advice)
        )
