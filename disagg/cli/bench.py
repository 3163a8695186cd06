"""`disagg bench`."""

import json
import math
import random
from collections.abc import Callable
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import rich
from rich.table import Table
from typer import Context, Exit, Option

from disagg.bench.backends import Backend, Model, connect_grpc, connect_openai
from disagg.bench.load import Load, Workload
from disagg.bench.replay import Replay, TraceLoad
from disagg.bench.run import check_outputs, check_positive, run_benchmark
from disagg.bench.summary import Targets
from disagg.bench.trace import read_trace
from disagg.cli import options
from disagg.cli.address import grpc_target
from disagg.client import AsyncClient
from disagg.common.errors import DisaggError
from disagg.common.settings_base import flag
from disagg.launcher.admin_client import DEFAULT_ADDRESS, GatewayHttp

DEFAULT_CONCURRENCY, DEFAULT_REQUESTS = 16, 64
_RANDOM_ONLY = "input_tokens", "output_tokens", "shared_prefix", "turn_tokens"
_TRACE_ONLY = "block_tokens", "speedup", "max_pause", "page_size"


class Api(StrEnum):
    GRPC = "grpc"
    OPENAI = "openai"


def _count(text: str, least: int = 1) -> Any:
    return Option(min=least, help=text)


def bench(
    context: Context,
    address: options.AnyAddress = None,
    backend: Annotated[Api, Option(help="openai drives any server's /v1/completions.")] = Api.GRPC,
    model: Annotated[str | None, Option(help="For openai. Default: the server's first.")] = None,
    vocab_size: Annotated[
        int | None, _count("Token ids stay below it. Default: the model's; 32000 for openai.")
    ] = None,
    http_address: Annotated[
        str | None, Option(help="Where to read metrics, for advice. Default: an HTTP --address.")
    ] = None,
    requests: Annotated[
        int | None, _count("Conversations to send. Default: 64, or a whole trace.")
    ] = None,
    concurrency: Annotated[
        int | None, _count("Most at once. Default: 16; none with --rate or a timed trace.")
    ] = None,
    rate: Annotated[float | None, Option(help="Poisson arrivals, a second.")] = None,
    input_tokens: Annotated[int, _count("Prompt tokens of a first turn.")] = 1024,
    output_tokens: Annotated[int, _count("Tokens of every reply.")] = 128,
    shared_prefix: Annotated[int, _count("Leading input tokens common to all.", 0)] = 0,
    turns: Annotated[
        int | None, _count("Requests in a conversation. Default: 1, or all of a trace's.")
    ] = None,
    turn_tokens: Annotated[int, _count("New input tokens of a later turn.")] = 128,
    trace: Annotated[
        Path | None, Option(help="Replay a .jsonl of requests, or .json conversations or a folder.")
    ] = None,
    block_tokens: Annotated[
        int | None, Option(min=1, max=1 << 20, help="Scale a trace's blocks to this many tokens.")
    ] = None,
    speedup: Annotated[float, Option(help="Divide a trace's times by this; inf drops them.")] = 1.0,
    max_pause: Annotated[
        float | None, Option(help="The longest pause in a trace's conversation, in seconds.")
    ] = None,
    page_size: Annotated[
        int, _count("Of the unlimited cache that a replay is compared with.")
    ] = 16,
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
    """Load a running service with random prompts or a trace, and report latency and throughput."""
    targets = Targets(first_token_ms, inter_token_ms)
    check_positive(True, rate=rate, target_rate=target_rate)
    check_positive(False, speedup=speedup, max_pause=max_pause, **targets._asdict())
    check_outputs(json_file, plot)
    seed = random.getrandbits(32) if seed is None else seed
    make_load: Callable[[Backend, Model], Load | TraceLoad]
    if trace:
        _refuse(context, _RANDOM_ONLY, "does not go with --trace, which gives the lengths")
        conversations = read_trace(trace, requests)
        if timed := conversations[0].pause is not None:
            _refuse(context, ("rate",), "does not go with a trace that has times: use --speedup")
        replay = Replay(
            concurrency or (None if rate or timed else DEFAULT_CONCURRENCY), rate, turns,
            block_tokens, speedup, max_pause, page_size, temperature, seed,
        )  # fmt: skip
        make_load = partial(TraceLoad, trace=conversations, replay=replay)
        described = {"trace": str(trace), "conversations": len(conversations)} | asdict(replay)
    else:
        _refuse(context, _TRACE_ONLY, "needs --trace")
        if shared_prefix > input_tokens:
            raise DisaggError("--shared-prefix is part of --input-tokens, so it cannot be longer")
        workload = Workload(
            requests or DEFAULT_REQUESTS, concurrency or (None if rate else DEFAULT_CONCURRENCY),
            rate, input_tokens, output_tokens, shared_prefix, turns or 1, turn_tokens, temperature,
            seed,
        )  # fmt: skip
        make_load, described = partial(Load, workload=workload), asdict(workload)

    if backend is Api.OPENAI:
        address, http = GatewayHttp(address or DEFAULT_ADDRESS, tls_ca, tls).url, None
        connect = partial(connect_openai, address, model, api_key, tls, tls_ca)
    else:
        _refuse(context, ("model",), "needs --backend openai")
        address, trust, http = grpc_target(address, tls, tls_ca)
        connect = partial(connect_grpc, partial(AsyncClient, address, api_key=api_key, tls=trust))
    http = GatewayHttp(http_address, tls_ca) if http_address else http
    timings, figures = run_benchmark(
        connect,
        address,
        http.metrics if http else None,
        make_load,
        vocab_size,
        targets,
        target_rate,
    )
    _show(figures)
    if json_file:
        json_file.write_text(json.dumps({"workload": described} | figures, indent=1))
    if plot and figures["completed"]:
        from disagg.bench.plot import save_plot

        save_plot(timings, plot)
    if figures["errors"]:
        raise Exit(1)


def _refuse(context: Context, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
            raise DisaggError(f"{flag(name)} {reason}")


def _show(figures: dict[str, Any]) -> None:
    print(
        "{completed} requests in {seconds:.1f} s: {requests_per_s:.2f} a second, of which "
        "{good_requests_per_s:.2f} good\n{input_tokens_per_s:.0f} tokens a second in, and "
        "{output_tokens_per_s:.0f} out".format(**figures)
    )
    if figures["computed_tokens"] is None:
        print("{prompt_tokens} prompt tokens; the server reports no cached ones".format(**figures))
    else:
        print("{computed_tokens} of {prompt_tokens} prompt tokens were computed".format(**figures))
    if least := figures.get("unlimited_cache_computed_tokens"):
        computed = figures["computed_tokens"]
        ratio = f"; this run computed {computed / least:.2f} times that" if computed else ""
        print(f"An unlimited cache would compute {least}{ratio}")
    if figures.get("too_long"):
        print("{too_long} requests do not fit the model, and were not sent".format(**figures))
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
