"""`disagg scale` and `disagg restart`. The controller does the work; these ask, and watch."""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from disagg.cli import options
from disagg.common.credentials import read_secret
from disagg.common.errors import DisaggError
from disagg.launcher.admin_client import DEFAULT_ADDRESS, GatewayHttp
from disagg.launcher.local_secret import own_secret_file

POLL_SECONDS = 0.25

SecretFile = Annotated[
    Path | None, Option(help="Default: that of your own `disagg serve` on this host.")
]
Wait = Annotated[bool, Option(help="Wait until it is done. The change goes on either way.")]


def scale(
    prefill: Annotated[int | None, Option(min=0, help="Default: as it is.")] = None,
    decode: Annotated[int | None, Option(min=1, help="Default: as it is.")] = None,
    address: options.HttpAddress = DEFAULT_ADDRESS,
    wait: Wait = True,
    cluster_secret_file: SecretFile = None,
    tls_ca: options.TlsCa = None,
) -> None:
    """Change the number of workers of a running service. No request is lost."""
    counts = {role: n for role, n in (("prefill", prefill), ("decode", decode)) if n is not None}
    if not counts:
        raise DisaggError("give --prefill, --decode or both")
    _change(GatewayHttp(address, tls_ca), "scale", counts, cluster_secret_file, wait)


def restart(
    address: options.HttpAddress = DEFAULT_ADDRESS,
    wait: Wait = True,
    cluster_secret_file: SecretFile = None,
    tls_ca: options.TlsCa = None,
) -> None:
    """Replace the workers of a running service, one at a time. No request is lost."""
    _change(GatewayHttp(address, tls_ca), "restart", {}, cluster_secret_file, wait)


def _change(
    gateway: GatewayHttp, route: str, body: dict[str, int], file: Path | None, wait: bool
) -> None:
    secret = read_secret(file or _own_secret_file(gateway))
    status = gateway.ask(route, secret, body)
    shown = {worker["id"]: "ready" for worker in status["workers"]}
    while wait:
        states = dict.fromkeys(shown, "removed") | {w["id"]: w["state"] for w in status["workers"]}
        for name, state in states.items():
            if state != shown.get(name):
                print(f"{name}: {state}", flush=True)
        shown = states
        for worker in status["workers"]:
            if worker["state"] == "failed" and not worker["outdated"]:
                raise DisaggError(f"{worker['error']} (the controller keeps trying)")
        if status["settled"]:
            print(
                "{prefill} prefill and {decode} decode workers are ready".format(**status["wanted"])
            )
            return
        time.sleep(POLL_SECONDS)
        status = gateway.ask("status", secret)


def _own_secret_file(gateway: GatewayHttp) -> Path:
    if file := own_secret_file(gateway.url):
        return file
    raise DisaggError(
        f"no `disagg serve` of yours is ready on this host at {gateway.url}: check --address, "
        "or give the --cluster-secret-file that it was started with"
    )
