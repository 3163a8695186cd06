import asyncio
import contextlib
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from disagg.cli import options
from disagg.cli.local_secret import shared_with_this_user
from disagg.config import ServeConfig

if TYPE_CHECKING:
    from disagg.gateway.server import Gateway


def _fleet(about: str) -> Any:
    return Option(help=about, rich_help_panel="Failover and scaling")


def _reuse(about: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=about, metavar=metavar, rich_help_panel="Prefix cache and hand-over")


def _door(about: str, *names: str, metavar: str = "FILE", envvar: str | None = None) -> Any:
    return Option(
        *names, help=about, metavar=metavar, envvar=envvar, rich_help_panel="Keys and TLS"
    )


def serve(
    context: Context,
    model: Annotated[str | None, Argument(help="A Hugging Face name or a folder.")] = None,
    config: Annotated[
        Path | None, Option(help="A YAML file with these flags as keys; a flag overrides it.")
    ] = None,
    prefill: Annotated[
        int | None, Option(help="Prefill workers; with 0, decode workers do both. Default: 1.")
    ] = None,
    decode: Annotated[int | None, Option(help="Decode workers. Default: 1.")] = None,
    host: Annotated[str | None, Option(help="Where to listen. Default: 127.0.0.1.")] = None,
    grpc_port: Annotated[int | None, Option(help="0 picks a free one. Default: 50051.")] = None,
    http_port: Annotated[int | None, Option(help="0 picks a free one. Default: 8000.")] = None,
    ray_address: options.RayAddress = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    kv_cache_dtype: options.KvCacheDtype = None,
    kv_scale_format: options.KvScaleFormat = None,
    served_model_name: Annotated[str | None, Option(help="Default: MODEL.")] = None,
    chat_template: Annotated[
        str | None, Option(metavar="FILE", help="A Jinja template. Default: the model's.")
    ] = None,
    kernels: options.Kernels = None,
    kernel: options.Kernel = None,
    page_size: options.PageSize = None,
    chunk_size: options.ChunkSize = None,
    cache_tokens: options.CacheTokens = None,
    max_seqs: Annotated[
        int | None, Option(help="Requests at once on one worker. Default: up to 256.")
    ] = None,
    max_model_len: Annotated[
        int | None, Option(help="Prompt plus completion. Default: the model's, if it fits.")
    ] = None,
    max_queue: Annotated[
        int | None, Option(help="Requests waiting on a worker before it refuses. Default: 1024.")
    ] = None,
    no_prefix_cache: Annotated[
        bool | None, _reuse("Compute every prompt whole.", "--no-prefix-cache")
    ] = None,
    state_checkpoints: Annotated[
        int | None, _reuse("Recurrent states kept for reuse. Default: 20% of the cache memory.")
    ] = None,
    local_prefill_below: Annotated[
        str | None,
        _reuse(
            "A decode worker that lacks fewer of a prompt's tokens computes them itself. "
            "Default: auto, which weighs what each side has cached.",
            metavar="N",
        ),
    ] = None,
    kv_transport: Annotated[
        str | None, _reuse("grpc, or auto: shared memory or CUDA IPC on one host. Default: auto.")
    ] = None,
    max_prefill: Annotated[int | None, _fleet("Autoscale from --prefill up to this.")] = None,
    max_decode: Annotated[int | None, _fleet("Autoscale from --decode up to this.")] = None,
    autoscale_seconds: Annotated[
        int | None,
        _fleet("Load is averaged over this to grow, and 6 times it to shrink. Default: 10."),
    ] = None,
    drain_seconds: Annotated[
        int | None, _fleet("For running requests, when a worker or the service stops. Default: 30.")
    ] = None,
    worker_wait_seconds: Annotated[
        int | None, _fleet("How long a request waits for a decode worker. Default: 60.")
    ] = None,
    step_timeout_seconds: Annotated[
        int | None, _fleet("A worker whose step takes longer is restarted. Default: 300.")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        _door("A key that clients must send. Repeatable.", metavar="KEY", envvar=options.API_KEY),
    ] = None,
    api_key_file: Annotated[str | None, _door("Such keys, one a line.")] = None,
    allow_unauthenticated: Annotated[
        bool | None,
        _door("Allow a --host beyond loopback with no key.", "--allow-unauthenticated", metavar=""),
    ] = None,
    tls_cert: Annotated[str | None, _door("The gateway's PEM certificate chain.")] = None,
    tls_key: Annotated[str | None, _door("Its private key.")] = None,
    cluster_secret_file: Annotated[
        str | None, _door("The secret of internal calls. Default: a random one.")
    ] = None,
    cluster_tls_cert: Annotated[
        str | None, _door("For mutual TLS on internal calls: a certificate for the name disagg.")
    ] = None,
    cluster_tls_key: Annotated[str | None, _door("Its private key.")] = None,
    cluster_tls_ca: Annotated[str | None, _door("The authority that signed it.")] = None,
) -> None:
    """Start prefill workers, decode workers and a gateway."""
    flags = {name: value for name, value in context.params.items() if name != "config"}
    settings = ServeConfig.load(config, flags)
    os.environ.pop(options.API_KEY, None)  # or every process of a private Ray would inherit it
    with contextlib.suppress(KeyboardInterrupt):
        from disagg.cli.service import run_service

        run_service(settings, partial(_announce_and_wait, settings))


async def _announce_and_wait(settings: ServeConfig, gateway: "Gateway") -> None:
    shared = shared_with_this_user(gateway.doors.cluster.secret, gateway.http_port)
    with contextlib.nullcontext() if settings.cluster_secret_file else shared:
        print(f"ready: gRPC on {gateway.grpc_address}, HTTP on {gateway.http_url}", flush=True)
        await asyncio.Event().wait()
