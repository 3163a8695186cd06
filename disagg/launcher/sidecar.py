"""Runs a sidecar: a gateway to a fleet that runs elsewhere. It imports neither torch nor Ray."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

import uvloop

from disagg.common.errors import ConfigError
from disagg.common.logs import log_to_stderr, with_log_format
from disagg.common.settings import SidecarConfig
from disagg.gateway.api.authentication import Authentication
from disagg.gateway.api.listeners import check_listeners
from disagg.gateway.process import tune_process
from disagg.gateway.server import Gateway
from disagg.launcher.local_secret import own_secret
from disagg.launcher.signals import cancel_on_signals


def run_sidecar(config: SidecarConfig, on_ready: Callable[[Gateway], None]) -> None:
    """Serves until SIGINT or SIGTERM, then drains and raises CancelledError."""
    secret = None if config.cluster_secret_file else own_secret(config.controller)
    if not (secret or config.cluster_secret_file):
        raise ConfigError(
            f"no `disagg serve` of yours is ready on this host with its controller at "
            f"{config.controller}: check --controller, or give the fleet's "
            "--cluster-secret-file"
        )
    config = with_log_format(config)
    log_to_stderr("sidecar", config)
    auth = Authentication.read(config)
    if secret:
        auth = auth._replace(cluster=replace(auth.cluster, secret=secret))
    check_listeners(config)
    uvloop.run(_serve(config, auth, on_ready))


async def _serve(
    config: SidecarConfig, auth: Authentication, on_ready: Callable[[Gateway], None]
) -> None:
    async def announce() -> None:
        while not gateway.core.fleet.ready:
            await gateway.core.fleet.changed()
        on_ready(gateway)

    cancel_on_signals()
    tune_process()
    gateway = Gateway(None, config, auth)
    announcing = asyncio.create_task(announce())
    try:
        await gateway.listen()
        await asyncio.shield(gateway.follow(config.controller))  # a drain still needs its updates
    finally:
        announcing.cancel()
        await gateway.stop()
