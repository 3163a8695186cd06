"""One benchmark run: checks its arguments, sends the load and summarises it."""

import asyncio
import importlib.util
import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from disagg.bench.advice import advise, read_counters
from disagg.bench.backends import Backend, Model
from disagg.bench.load import Load, Timing
from disagg.bench.replay import TraceLoad
from disagg.bench.summary import Targets, summarise
from disagg.common.errors import DisaggError
from disagg.common.settings_base import flag

_PLOT_SUFFIXES = ".png", ".svg", ".pdf"


def run_benchmark(
    connect: Callable[[], AbstractAsyncContextManager[Backend]],
    address: str,
    read_metrics: Callable[[], str] | None,
    make_load: Callable[[Backend, Model], Load | TraceLoad],
    vocab_size: int | None,
    targets: Targets,
    target_rate: float | None,
) -> tuple[list[Timing], dict[str, Any]]:
    """Returns each request's timing, and the figures. Sizing advice needs `read_metrics`."""
    before = read_counters(read_metrics()) if read_metrics else {}
    load, timings, seconds = asyncio.run(_send(connect, address, make_load, vocab_size))
    figures = summarise(timings, seconds, targets) | load.figures()
    figures["advice"] = "it needs the gateway's HTTP address as --http-address"
    if read_metrics:
        try:
            after, rate = read_counters(read_metrics()), target_rate or figures["requests_per_s"]
            figures["advice"] = advise(before, after, figures["completed"], rate)
        except DisaggError as error:
            figures["advice"] = str(error)
    return timings, figures


def check_positive(finite: bool, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and (not value > 0 or (finite and value == math.inf)):
            raise DisaggError(f"{flag(name)} must be a positive number, not {value}")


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
    connect: Callable[[], AbstractAsyncContextManager[Backend]],
    address: str,
    make_load: Callable[[Backend, Model], Load | TraceLoad],
    vocab_size: int | None,
) -> tuple[Load | TraceLoad, list[Timing], float]:
    async with connect() as backend:
        try:
            model = await backend.model()
        except DisaggError as error:
            raise DisaggError(f"{address}: {error}") from None
        load = make_load(backend, model._replace(vocab_size=vocab_size or model.vocab_size))
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task(escape(model.name), total=load.requests)
            return load, *await load.run(lambda count: progress.advance(task, count))
