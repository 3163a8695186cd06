import asyncio
import importlib.util
import json
import math
import random
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import rich
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from typer import Exit, Option

from disagg.bench.advice import Counters, advise, read_counters
from disagg.bench.load import Load, Timing, Workload
from disagg.bench.summary import Targets, summarise
from disagg.cli import options
from disagg.client import DEFAULT_ADDRESS, AsyncClient, RequestError
from disagg.common.errors import DisaggError
from disagg.launcher.admin_client import GatewayHttp

DEFAULT_CONCURRENCY = 16
_PLOT_SUFFIXES = ".png", ".svg", ".pdf"


def _count(text: str, least: int = 1) -> Any:
    return Option(min=least, help=text)


def bench(
    address: Annotated[str, Option(help="The gateway's gRPC address.")] = DEFAULT_ADDRESS,
    http_address: Annotated[
        str | None, Option(help="Its HTTP address, whose metrics give advice on the fleet's size.")
    ] = None,
    requests: Annotated[int, _count("Conversations to send.")] = 64,
    concurrency: Annotated[
        int | None, _count("Most at once. Default: 16; none with --rate.")
    ] = None,
    rate: Annotated[float | None, Option(help="Poisson arrivals, a second.")] = None,
    input_tokens: Annotated[int, _count("Of a first turn.")] = 1024,
    output_tokens: Annotated[int, _count("Of every reply.")] = 128,
    shared_prefix: Annotated[int, _count("Leading input tokens common to all.", 0)] = 0,
    turns: Annotated[int, _count("Requests in a conversation.")] = 1,
    turn_tokens: Annotated[int, _count("New input tokens of a later turn.")] = 128,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, Option(help="Default: a new one, so no prompt repeats.")] = None,
    first_token_ms: Annotated[float, Option(help="The limit for goodput.")] = math.inf,
    inter_token_ms: Annotated[float, Option(help="The same, on a request's mean.")] = math.inf,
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
    targets = Targets(first_token_ms, inter_token_ms)
    _check(workload, dict(rate=rate, target_rate=target_rate), targets._asdict())
    _check_outputs(json_file, plot)
    http = GatewayHttp(http_address, tls_ca) if http_address else None
    before = read_counters(http.metrics()) if http else {}
    timings, seconds = asyncio.run(
        _run(lambda: AsyncClient(address, api_key=api_key, tls=tls_ca or tls), address, workload)
    )
    figures = summarise(timings, seconds, targets)
    figures["advice"] = _advice(http, before, figures, target_rate)
    _show(figures)
    if json_file:
        json_file.write_text(json.dumps({"workload": asdict(workload)} | figures, indent=1))
    if plot and figures["completed"]:
        from disagg.bench.plot import save_plot

        save_plot(timings, plot)
    if figures["errors"]:
        raise Exit(1)


def _check(workload: Workload, rates: dict[str, float | None], limits: dict[str, float]) -> None:
    for name, value in (rates | limits).items():
        if value is not None and not (value > 0 and (name in limits or value < math.inf)):
            raise DisaggError(f"--{name.replace('_', '-')} must be a positive number, not {value}")
    if workload.shared_prefix > workload.input_tokens:
        raise DisaggError("--shared-prefix is part of --input-tokens, so it cannot be longer")


def _check_outputs(json_file: Path | None, plot: Path | None) -> None:
    """Before the run, whose results would otherwise be lost."""
    for file in filter(None, (json_file, plot)):
        if file.is_dir() or not file.parent.is_dir():
            raise DisaggError(f"cannot write {file}: it must be a file in a folder that exists")
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise DisaggError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise DisaggError("--plot needs matplotlib (the `plot` extra)")


async def _run(
    connect: Callable[[], AsyncClient], address: str, workload: Workload
) -> tuple[list[Timing], float]:
    try:
        client = connect()
    except (OSError, ValueError) as error:
        raise DisaggError(str(error)) from None
    async with client:
        try:
            model = await client.model_info()
        except RequestError as error:
            raise DisaggError(f"{address}: {error}") from None
        if workload.longest > model.max_model_len:
            limit = model.max_model_len
            raise DisaggError(f"a conversation has {workload.longest} tokens, but {limit} fit")
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task(model.name, total=workload.conversations * workload.turns)
            load = Load(client, workload, model.vocab_size, lambda n: progress.advance(task, n))
            return await load.run()


def _advice(
    http: GatewayHttp | None, before: Counters, figures: dict[str, Any], rate: float | None
) -> dict[str, Any] | str:
    if not http:
        return "it needs --http-address"
    try:
        after = read_counters(http.metrics())
    except DisaggError as error:
        return str(error)
    return advise(before, after, figures["completed"], rate or figures["requests_per_s"])


def _show(figures: dict[str, Any]) -> None:
    print(
        "{completed} requests in {seconds:.1f} s: {requests_per_s:.2f} a second, of which "
        "{good_requests_per_s:.2f} good\n{input_tokens_per_s:.0f} tokens a second in, and "
        "{output_tokens_per_s:.0f} out".format(**figures)
    )
    table = Table("ms", "mean", "p50", "p90", "p99", "max", box=None)
    stages = {f"stage: {name}": spread for name, spread in figures["stage_ms"].items()}
    for name, spread in (figures["latency_ms"] | stages).items():
        if spread:
            table.add_row(name.replace("_", " "), *(f"{ms:.1f}" for ms in spread.values()))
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
