import asyncio
import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit, Option

from disagg.cli import options
from disagg.common.errors import ConfigError
from disagg.common.settings import ServeConfig
from disagg.launcher.local_secret import shared_with_this_user

if TYPE_CHECKING:
    from disagg.gateway.server import Gateway


def _fleet(about: str) -> Any:
    return Option(help=about, rich_help_panel="Failover and scaling")


def _reuse(about: str, *names: str, metavar: str | None = None) -> Any:
    return Option(
        *names, help=about, metavar=metavar, rich_help_panel="Prefix cache and KV transfer"
    )


def _forecast(about: str, *names: str) -> Any:
    return Option(*names, help=about, rich_help_panel="Dry run")


def serve(
    context: Context,
    model: Annotated[str | None, Argument(help="A Hugging Face name or a folder.")] = None,
    config: options.Config = None,
    prefill: Annotated[
        int | None, Option(help="Prefill workers; with 0, decode workers do both. Default: 1.")
    ] = None,
    decode: Annotated[int | None, Option(help="Decode workers. Default: 1.")] = None,
    host: options.Host = None,
    grpc_port: options.GrpcPort = None,
    http_port: options.HttpPort = None,
    grpc_socket: options.UnixSocket = None,
    http_socket: options.UnixSocket = None,
    log_format: options.LogFormat = None,
    no_request_log: options.NoRequestLog = None,
    ray_address: options.RayAddress = None,
    pools: Annotated[
        bool | None,
        Option("--pools", help="Put each rank on a node with its role as a Ray resource."),
    ] = None,
    controller_port: Annotated[
        int | None, Option(help="Where sidecars find the controller. Default: a free one.")
    ] = None,
    watch_config: Annotated[
        bool | None,
        Option("--watch-config", help="Resize when the file's prefill or decode changes."),
    ] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    quantization: options.Quantization = None,
    tensor_parallel: options.TensorParallel = None,
    prefill_tensor_parallel: Annotated[int | None, Option(help="The same for one role.")] = None,
    decode_tensor_parallel: Annotated[int | None, Option(help="The same for one role.")] = None,
    kv_cache_dtype: options.KvCacheDtype = None,
    kv_scale_format: options.KvScaleFormat = None,
    speculative_tokens: options.SpeculativeTokens = None,
    host_cache_gib: options.HostCacheGib = None,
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
    dry_run: Annotated[
        bool, _forecast("Print what each rank would hold, from config.json alone.", "--dry-run")
    ] = False,
    request_tokens: Annotated[int | None, _forecast("The request to size. Default: 8192.")] = None,
    gpu_memory: Annotated[
        float | None, _forecast("Each GPU's GiB. Default: this machine's, or an H100's.")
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
    """Start prefill workers, decode workers and a gateway."""
    own = "config", "dry_run", "request_tokens", "gpu_memory"
    flags = {name: value for name, value in context.params.items() if name not in own}
    settings = ServeConfig.load(config, flags)
    if dry_run:
        from disagg.launcher import dry_run as forecast

        fits = forecast.dry_run(settings, request_tokens=request_tokens, gpu_memory_gib=gpu_memory)
        raise Exit(0 if fits else 1)
    if request_tokens is not None or gpu_memory is not None:
        raise ConfigError("--request-tokens and --gpu-memory are for --dry-run")
    os.environ.pop(options.API_KEY, None)  # or every process of a private Ray would inherit it
    with contextlib.suppress(KeyboardInterrupt):
        from disagg.launcher.service import run_service

        reread = partial(ServeConfig.load, config, flags)
        run_service(settings, partial(_announce_and_wait, settings, reread), brief=False)


async def _announce_and_wait(
    settings: ServeConfig, reread: Callable[[], ServeConfig], gateway: "Gateway"
) -> None:
    from disagg.launcher.config_watch import resize_with_the_file

    controller_port = int(gateway.core.fleet.controller.rpartition(":")[2])
    with contextlib.ExitStack() as shared:
        if not settings.cluster_secret_file:
            for listener in (gateway.http_port or gateway.http_address, controller_port):
                shared.enter_context(shared_with_this_user(gateway.auth.cluster.secret, listener))
        print(f"ready: gRPC on {gateway.grpc_address}, HTTP on {gateway.http_url}", flush=True)
        if settings.watch_config:
            await resize_with_the_file(gateway.core.fleet, settings, reread)
        await asyncio.Event().wait()
