"""`disagg status`."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Annotated, Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text
from typer import Option

from disagg.cli import options
from disagg.common.errors import DisaggError
from disagg.launcher.admin_client import DEFAULT_ADDRESS, GatewayHttp

_COLOURS = dict(ready="green", starting="yellow", draining="yellow")


def status(
    address: options.HttpAddress = DEFAULT_ADDRESS,
    as_json: Annotated[bool, Option("--json", help="Print /status as it is.")] = False,
    watch: Annotated[bool, Option("--watch", help="Keep it up to date, until Ctrl-C.")] = False,
    interval: Annotated[float, Option(min=0.1, max=3600, help="Seconds, for --watch.")] = 1.0,
    api_key: options.ApiKey = None,
    tls: options.Tls = False,
    tls_ca: options.TlsCa = None,
) -> None:
    """Show the workers of a running service."""
    gateway, console = GatewayHttp(address, tls_ca, tls), Console()
    document = gateway.ask("status", api_key)  # a wrong address or key ends even a watch
    if not watch:
        if as_json:
            print(json.dumps(document, indent=2))
        else:
            console.print(_render(document), soft_wrap=True)
        return
    readings = _readings(gateway, api_key, interval)
    with contextlib.suppress(KeyboardInterrupt):
        if console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for reading in readings:
                    live.update(_render_with_time(reading), refresh=True)
        for reading in readings:
            if as_json:
                print(json.dumps(reading), flush=True)
            else:
                console.print(_render_with_time(reading), "", soft_wrap=True)


def _readings(gateway: GatewayHttp, key: str | None, seconds: float) -> Iterator[dict[str, Any]]:
    """Polls /status. An error is shown as a reading, and does not end the watch."""
    while True:
        try:
            yield gateway.ask("status", key)
        except DisaggError as error:
            yield {"error": {"message": str(error)}}
        time.sleep(seconds)


def _render_with_time(reading: dict[str, Any]) -> Group:
    failure = reading.get("error")
    body = Text(failure["message"], "red") if failure else _render(reading)
    return Group(Text(time.strftime("%H:%M:%S"), "dim"), body)


def _render(document: dict[str, Any]) -> Group:
    columns = "worker", "state", "pid", "pages", "slots", "waiting", "restarts", "requests"
    table, errors = Table(*columns, box=None), []
    for worker in document["workers"]:
        counts, requests = ["-"] * 3, "-"
        if worker["pages"]:
            counts = [f"{worker[f'{pool}_in_use']}/{worker[pool]}" for pool in ("pages", "slots")]
            counts.append(str(worker["requests_waiting"]))
            requests = str(worker["requests_open"])
        state = Text(worker["state"], _COLOURS.get(worker["state"], "red"))
        pid, restarts = str(worker["pid"] or "-"), str(worker["restarts"])
        table.add_row(worker["id"], state, pid, *counts, restarts, requests)
        if worker["error"]:
            errors.append(Text(f"{worker['id']}: {worker['error']}"))
    if (rollout := document["rollout"]) and rollout["state"] != "done":
        cause = f": {rollout['error']}" if rollout["error"] else ""
        errors.append(Text(f"change to {rollout['model']}: {rollout['state']}{cause}"))
    model = Text(document["model"], no_wrap=True, overflow="ignore")
    controller = document["controller"]["address"] or "not started; waiting for nodes"
    return Group(model, table, *errors, Text(f"controller: {controller}"))
