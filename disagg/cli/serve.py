"""`disagg serve` and `disagg gateway`. Only the first may import torch or Ray, and only lazily."""

import asyncio
import contextlib
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from disagg.cli import options
from disagg.cli.flags import declared, print_note, with_flags
from disagg.common.errors import ConfigError
from disagg.common.settings import ServeConfig, SidecarConfig

if TYPE_CHECKING:
    from disagg.gateway.server import Gateway

_dry = partial(Option, rich_help_panel="Dry run")


@with_flags(declared(ServeConfig))
def serve(
    config: options.Config = None,
    dry_run: Annotated[
        bool, _dry("--dry-run", help="Print each rank's memory plan, from config.json alone.")
    ] = False,
    request_tokens: Annotated[int | None, _dry(help="The request to size. Default: 8192.")] = None,
    gpu_memory: Annotated[
        float | None, _dry(help="Each GPU's GiB. Default: this machine's, or an H100's.")
    ] = None,
    **flags: Any,
) -> None:
    """Start prefill workers, decode workers and a gateway. vLLM's flags work too."""
    settings = ServeConfig.load(config, flags, print_note)
    if dry_run:
        from disagg.launcher.dry_run import dry_run as plan

        fits = plan(settings, request_tokens=request_tokens, gpu_memory_gib=gpu_memory)
        raise Exit(0 if fits else 1)
    if request_tokens is not None or gpu_memory is not None:
        raise ConfigError("--request-tokens and --gpu-memory are for --dry-run")
    with contextlib.suppress(KeyboardInterrupt):
        from disagg.launcher.service import serve_until_signalled

        reread = partial(ServeConfig.load, config, flags)
        serve_until_signalled(settings, config, reread, _print_ready)


@with_flags(declared(SidecarConfig))
def gateway(config: options.Config = None, **flags: Any) -> None:
    """Start a sidecar: one more gateway to a running fleet. It needs no copy of the model."""
    settings = SidecarConfig.load(config, flags)
    with contextlib.suppress(KeyboardInterrupt, asyncio.CancelledError):
        from disagg.launcher.sidecar import run_sidecar

        run_sidecar(settings, _print_ready)


def _print_ready(gateway: "Gateway") -> None:
    print(f"ready: gRPC on {gateway.grpc_address}, HTTP on {gateway.http_url}", flush=True)
