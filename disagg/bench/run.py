"""One benchmark run: checks its arguments, sends the load and summarises it."""

import asyncio
import importlib.util
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from disagg.bench.advice import advise, read_counters
from disagg.bench.load import Load, Timing, Workload
from disagg.bench.summary import Targets, summarise
from disagg.client import AsyncClient, RequestError
from disagg.common.errors import DisaggError
from disagg.common.settings_base import flag

_PLOT_SUFFIXES = ".png", ".svg", ".pdf"


def run_benchmark(
    connect: Callable[[], AsyncClient],
    address: str,
    read_metrics: Callable[[], str] | None,
    workload: Workload,
    targets: Targets,
    target_rate: float | None,
) -> tuple[list[Timing], dict[str, Any]]:
    """Returns each request's timing, and the figures. Sizing advice needs `read_metrics`."""
    rates = dict(rate=workload.rate, target_rate=target_rate)
    for name, value in (rates | targets._asdict()).items():
        if value is not None and (not value > 0 or (name in rates and value == math.inf)):
            raise DisaggError(f"{flag(name)} must be a positive number, not {value}")
    if workload.shared_prefix > workload.input_tokens:
        raise DisaggError("--shared-prefix is part of --input-tokens, so it cannot be longer")
    before = read_counters(read_metrics()) if read_metrics else {}
    timings, seconds = asyncio.run(_send(connect, address, workload))
    figures = summarise(timings, seconds, targets)
    figures["advice"] = "it needs the gateway's HTTP address as --address"
    if read_metrics:
        try:
            after, rate = read_counters(read_metrics()), target_rate or figures["requests_per_s"]
            figures["advice"] = advise(before, after, figures["completed"], rate)
        except DisaggError as error:
            figures["advice"] = str(error)
    return timings, figures


def check_outputs(json_file: Path | None, plot: Path | None) -> None:
    """Fails before the run, so that a bad path does not lose its results."""
    for file in filter(None, (json_file, plot)):
        if file.is_dir() or not file.parent.is_dir():
            raise DisaggError(f"cannot write {file}: it must be a file in a folder that exists")
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise DisaggError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise DisaggError("--plot needs matplotlib (the `plot` extra)")


async def _send(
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
        if workload.longest > (limit := model.max_model_len):
            raise DisaggError(f"a conversation has {workload.longest} tokens, but {limit} fit")
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task(model.name, total=workload.conversations * workload.turns)
            load = Load(client, workload, model.vocab_size, lambda n: progress.advance(task, n))
            return await load.run()
