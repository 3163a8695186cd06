import http.client
import json
import urllib.request
from typing import Annotated

import rich
from rich.table import Table
from typer import Option

from disagg.errors import DisaggError


def status(
    address: Annotated[str, Option(help="The gateway's HTTP address.")] = "127.0.0.1:8000",
    as_json: Annotated[bool, Option("--json", help="Print /status as it is.")] = False,
) -> None:
    """Show the workers of a running service."""
    url = (address if "://" in address else f"http://{address}").rstrip("/") + "/status"
    try:
        with urllib.request.urlopen(url, timeout=10) as response:
            document = json.load(response)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DisaggError(
            f"no gateway answers at {url}: {getattr(error, 'reason', error)}"
        ) from None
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
