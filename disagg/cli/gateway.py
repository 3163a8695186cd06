"""`disagg gateway`: the sidecar. Nothing that it imports may import torch or Ray."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from disagg.cli import options
from disagg.common.errors import ConfigError
from disagg.common.logs import log_to_stderr, with_log_format
from disagg.common.settings import SidecarConfig
from disagg.launcher.local_secret import own_secret_file
from disagg.launcher.signals import until_signalled

if TYPE_CHECKING:
    from disagg.gateway.server import Gateway


def gateway(
    context: Context,
    controller: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The fleet's; `disagg status` shows it.")
    ] = None,
    config: options.Config = None,
    host: options.Host = None,
    grpc_port: options.GrpcPort = None,
    http_port: options.HttpPort = None,
    grpc_socket: options.UnixSocket = None,
    http_socket: options.UnixSocket = None,
    log_format: options.LogFormat = None,
    no_request_log: options.NoRequestLog = None,
    max_queue: Annotated[
        int | None, Option(help="Requests that may wait while no worker is ready. Default: 1024.")
    ] = None,
    drain_seconds: Annotated[
        int | None, Option(help="For running requests, when it stops. Default: 30.")
    ] = None,
    worker_wait_seconds: Annotated[
        int | None, Option(help="How long a request waits for a decode worker. Default: 60.")
    ] = None,
    api_key: options.ApiKeys = None,
    api_key_file: options.ApiKeyFile = None,
    allow_unauthenticated: options.AllowUnauthenticated = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.PrivateKey = None,
    cluster_secret_file: options.ClusterSecretFile = None,
    cluster_tls_cert: options.ClusterTlsCert = None,
    cluster_tls_key: options.PrivateKey = None,
    cluster_tls_ca: options.ClusterTlsCa = None,
) -> None:
    """Start one more gateway to a running fleet. It needs no copy of the model."""
    import uvloop

    flags = {name: value for name, value in context.params.items() if name != "config"}
    settings = _with_a_secret(with_log_format(SidecarConfig.load(config, flags)))
    log_to_stderr("sidecar", settings)
    with contextlib.suppress(KeyboardInterrupt, asyncio.CancelledError):
        uvloop.run(until_signalled(_listening(settings), partial(_follow, settings.controller)))


def _with_a_secret(settings: SidecarConfig) -> SidecarConfig:
    if settings.cluster_secret_file:
        return settings
    if file := own_secret_file(f"//{settings.controller}"):
        return replace(settings, cluster_secret_file=str(file))
    raise ConfigError(
        f"no `disagg serve` of yours is ready on this host with its controller at "
        f"{settings.controller}: check --controller, or give the fleet's --cluster-secret-file"
    )


@contextlib.asynccontextmanager
async def _listening(settings: SidecarConfig) -> AsyncIterator["Gateway"]:
    from disagg.gateway.api.authentication import Authentication
    from disagg.gateway.api.listeners import check_listeners
    from disagg.gateway.server import Gateway

    auth = Authentication.read(settings)
    check_listeners(settings)
    sidecar = Gateway(None, settings, auth)
    try:
        await sidecar.listen()
        yield sidecar
    finally:
        await sidecar.stop()


async def _follow(controller: str, sidecar: "Gateway") -> None:
    async def announce() -> None:
        while not sidecar.core.fleet.ready:
            await sidecar.core.fleet.changed()
        print(f"ready: gRPC on {sidecar.grpc_address}, HTTP on {sidecar.http_url}", flush=True)

    announcing = asyncio.create_task(announce())
    try:
        await asyncio.shield(sidecar.follow(controller))  # a drain still needs the fleet's news
    finally:
        announcing.cancel()
