import json
from typing import Annotated

import rich
from rich.table import Table
from typer import Option

from disagg.cli import options
from disagg.cli.gateway_http import DEFAULT_ADDRESS, GatewayHttp


def status(
    address: options.HttpAddress = DEFAULT_ADDRESS,
    as_json: Annotated[bool, Option("--json", help="Print /status as it is.")] = False,
    api_key: options.ApiKey = None,
    tls_ca: options.TlsCa = None,
) -> None:
    """Show the workers of a running service."""
    document = GatewayHttp(address, tls_ca).ask("status", api_key)
    if as_json:
        print(json.dumps(document, indent=2))
        return
    table = Table("worker", "state", "pid", "pages", "slots", "waiting", "restarts", box=None)
    for worker in document["workers"]:
        counts = ["-"] * 3
        if worker["pages"]:
            counts = [f"{worker[f'{pool}_in_use']}/{worker[pool]}" for pool in ("pages", "slots")]
            counts.append(str(worker["requests_waiting"]))
        pid, restarts = str(worker["pid"] or "-"), str(worker["restarts"])
        table.add_row(worker["id"], worker["state"], pid, *counts, restarts)
    print(document["model"])
    rich.print(table)
    for worker in document["workers"]:
        if worker["error"]:
            print(f"{worker['id']}: {worker['error']}")
