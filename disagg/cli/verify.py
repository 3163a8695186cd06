from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option
from typer.core import TyperCommand

from disagg.cli import options
from disagg.common.errors import ConfigError
from disagg.common.settings import CHOICES, ServeConfig


class VerifyCommand(TyperCommand):
    """--kernels without a backend stands for --kernel-table. Typer has no optional values."""

    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        spelt = [
            "--kernel-table" if word == "--kernels" and not _may_be_backend(following) else word
            for word, following in zip(args, [*args[1:], "-"], strict=False)
        ]
        return super().parse_args(context, spelt)


def _may_be_backend(word: str) -> bool:
    """A misspelt one too, so that it is refused as such."""
    other = word.startswith("-") or "/" in word or Path(word).is_dir()
    return word in CHOICES["kernels"] or not other


def verify(
    context: Context,
    model: Annotated[str | None, Argument(help="A Hugging Face name or a folder.")] = None,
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
    kernel_table: Annotated[
        bool,
        Option(
            "--kernel-table",
            help="Only compare each kernel with its reference; this needs no model or weights. "
            "--kernels alone does the same.",
        ),
    ] = False,
    speculative_tokens: options.SpeculativeTokens = None,
    host_cache_gib: options.HostCacheGib = None,
) -> None:
    """Compare disaggregated, colocated and transformers' log-probabilities; fail if they differ."""
    if not (model or kernel_table or kernels or kernel):
        raise ConfigError("name a model, or check the kernels alone: disagg verify --kernels")
    fixed = {"model": model or "", "kernel_table": None, "grpc_port": 0, "http_port": 0}
    config = ServeConfig.load(None, context.params | fixed)
    if kernel_table or not model:
        from disagg.verify.kernel_table import print_kernel_table

        passed = print_kernel_table(config)
    else:
        from disagg.verify.compare import run_verification

        passed = run_verification(config)
    if not passed:
        raise Exit(1)
