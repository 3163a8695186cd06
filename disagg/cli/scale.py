"""`disagg scale` and `disagg restart`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from disagg.cli import options
from disagg.common.errors import DisaggError
from disagg.launcher.admin_client import DEFAULT_ADDRESS, GatewayHttp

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
    tls: options.Tls = False,
    tls_ca: options.TlsCa = None,
) -> None:
    """Change the number of workers of a running service. No request is lost."""
    counts = {role: n for role, n in (("prefill", prefill), ("decode", decode)) if n is not None}
    if not counts:
        raise DisaggError("give --prefill, --decode or both")
    _change(GatewayHttp(address, tls_ca, tls), "scale", counts, cluster_secret_file, wait)


def restart(
    model: Annotated[
        str | None, Option(help="Change to this Hugging Face name or folder, with no outage.")
    ] = None,
    revision: Annotated[
        str | None, Option(help="Change to this branch, tag or commit of the model.")
    ] = None,
    grace_seconds: Annotated[
        int | None,
        Option(min=0, help="Time for the old model's running requests to finish. Default: 3600."),
    ] = None,
    address: options.HttpAddress = DEFAULT_ADDRESS,
    wait: Wait = True,
    cluster_secret_file: SecretFile = None,
    tls: options.Tls = False,
    tls_ca: options.TlsCa = None,
) -> None:
    """Replace the workers of a running service, or its model. No request is lost."""
    if grace_seconds is not None and model is None and revision is None:
        raise DisaggError("--grace-seconds is for --model or --revision")
    if model and Path(model).is_dir():  # the service has another working folder
        model = str(Path(model).absolute())
    given = dict(model=model, revision=revision, grace_seconds=grace_seconds)
    body = {name: value for name, value in given.items() if value is not None}
    _change(GatewayHttp(address, tls_ca, tls), "restart", body, cluster_secret_file, wait)


def _change(
    gateway: GatewayHttp, route: str, body: dict[str, Any], file: Path | None, wait: bool
) -> None:
    secret = gateway.cluster_secret(file)
    status = gateway.ask(route, secret, body)
    if wait:
        for line in gateway.follow_change(status, secret, "model" in body or "revision" in body):
            print(line, flush=True)
