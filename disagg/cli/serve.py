import asyncio
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from disagg.cli import options
from disagg.config import ServeConfig

if TYPE_CHECKING:
    from disagg.gateway.server import Gateway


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
) -> None:
    """Start prefill workers, decode workers and a gateway."""
    flags = {name: value for name, value in context.params.items() if name != "config"}
    settings = ServeConfig.load(config, flags)
    with contextlib.suppress(KeyboardInterrupt):
        from disagg.cli.service import run_service

        run_service(settings, _announce_and_wait)


async def _announce_and_wait(gateway: "Gateway") -> None:
    print(
        f"ready: gRPC on {gateway.grpc_address}, HTTP on http://{gateway.http_address}", flush=True
    )
    await asyncio.Event().wait()
