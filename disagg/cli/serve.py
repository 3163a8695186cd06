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
from disagg.planner.options import PlanOptions

if TYPE_CHECKING:
    from disagg.gateway.server import Gateway

_dry = partial(Option, rich_help_panel="Dry run")


@with_flags(declared(ServeConfig))
def serve(
    config: options.Config = None,
    dry_run: Annotated[
        bool, _dry("--dry-run", help="Plan placement, memory and speed from config.json alone.")
    ] = False,
    gpus: Annotated[
        int | None, _dry(help="List the layouts that fit so many GPUs, and recommend one.")
    ] = None,
    gpu_type: Annotated[
        str | None, _dry(help="H100, H200, B200 or MI300X. Default: this machine's, or H100.")
    ] = None,
    gpu_memory: Annotated[float | None, _dry(help="Each GPU's GiB. Default: its type's.")] = None,
    gpus_per_node: Annotated[int | None, _dry(help="The GPUs of a node. Default: 8.")] = None,
    network_gbit: Annotated[
        float | None, _dry(help="Each GPU's Gbit/s between nodes. Default: 400.")
    ] = None,
    request_tokens: Annotated[int | None, _dry(help="The prompt to size. Default: 8192.")] = None,
    cached_tokens: Annotated[
        int | None, _dry(help="How much of it is in the prefix cache. Default: 0.")
    ] = None,
    reply_tokens: Annotated[int | None, _dry(help="Its reply. Default: 1024.")] = None,
    **flags: Any,
) -> None:
    """Start prefill workers, decode workers and a gateway. vLLM's flags work too."""
    settings = ServeConfig.load(config, flags, print_note)
    asked = PlanOptions(
        gpus=gpus,
        gpu_type=gpu_type,
        gpu_memory=gpu_memory,
        gpus_per_node=gpus_per_node,
        network_gbit=network_gbit,
        request_tokens=request_tokens,
        cached_tokens=cached_tokens,
        reply_tokens=reply_tokens,
    )
    if dry_run:
        from disagg.launcher.dry_run import dry_run as plan

        raise Exit(0 if plan(settings, asked) else 1)
    if given := asked.given():
        raise ConfigError(f"{given[0]} is for --dry-run")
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
