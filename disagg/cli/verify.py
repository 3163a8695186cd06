from typing import Annotated

from typer import Argument, Context, Exit

from disagg.cli import options
from disagg.config import ServeConfig


def verify(
    context: Context,
    model: Annotated[str, Argument(help="A Hugging Face name or a folder.")],
    ray_address: options.RayAddress = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    quantization: options.Quantization = None,
    tensor_parallel: options.TensorParallel = None,
    kv_cache_dtype: options.KvCacheDtype = None,
    kv_scale_format: options.KvScaleFormat = None,
    kernels: options.Kernels = None,
    kernel: options.Kernel = None,
    page_size: options.PageSize = None,
    chunk_size: options.ChunkSize = None,
    cache_tokens: options.CacheTokens = None,
) -> None:
    """Compare disaggregated, colocated and transformers' log-probabilities; fail if they differ."""
    from disagg.cli.verification import run_verification

    config = ServeConfig.load(None, context.params | {"grpc_port": 0, "http_port": 0})
    if not run_verification(config):
        raise Exit(1)
