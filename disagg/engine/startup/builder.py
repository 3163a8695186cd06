"""Builds an engine from its settings: device, kernels, weights, then the KV cache."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from glob import glob
from pathlib import Path
from typing import Any

import torch

from disagg.common import hub
from disagg.common.errors import ConfigError
from disagg.common.overlay import overlay
from disagg.common.settings import EngineConfig, Role
from disagg.distributed.process_group import ProcessGroup, Rendezvous
from disagg.distributed.tensor_parallel import ONE_RANK
from disagg.engine.engine import Engine
from disagg.engine.plan import AUTO_DRAFTS, most_drafts
from disagg.engine.runner.model_runner import ModelRunner
from disagg.engine.scheduler.tiers import NO_TIERS
from disagg.engine.startup.profiling import check_host_memory, measure_budget
from disagg.engine.startup.sizing import MOST_SEQS, Sizes, size_cache
from disagg.engine.startup.tiers import build_tiers
from disagg.kv_cache.pools import Allocate, CachePools, private_memory
from disagg.models.loader import LoadedModel, load_model
from disagg.models.model import Model
from disagg.models.weights_digest import one_rank
from disagg_kernels.backends import BackendError, Kernels
from disagg_kernels.checks import check_kernels
from disagg_kernels.targets import target_of

log = logging.getLogger(__name__)

CHUNK_SIZES = {"cuda": 8192, "cpu": 512}
GPU_FILES = "/dev/nvidia[0-9]*", "/dev/kfd"  # NVIDIA's devices, and ROCm's


def start_engine(
    config: EngineConfig,
    folder: Path,
    gpu_share: float = 1.0,
    on_progress: Callable[[float], None] | None = None,
    *,
    decodes: bool = True,
    allocate: Allocate = private_memory,
    rendezvous: Rendezvous | None = None,
) -> tuple[Engine, LoadedModel]:
    """Loads the model and builds an engine around it. `gpu_share` is its part of a shared GPU. With
    a `rendezvous` it is one rank, and only the driver rank's engine is stepped."""
    config = config if decodes else replace(config, host_cache_gib=None)
    device = choose_device(config.device)
    group = ProcessGroup(rendezvous, device) if rendezvous else None

    def report(progress: float) -> None:
        if group:
            group.report_progress()
        if on_progress:
            on_progress(progress)

    try:
        kernels = Kernels(device, config.kernels, config.kernel)
        settings = model_settings(config) | {"ranks": group.ranks if group else ONE_RANK}
        with overlay(folder, config.hf_overrides) as files:
            document = hub.read_json(files / "config.json")
            dtype = choose_dtype(config.dtype, device.type == "cpu", document)
            gather = group.all_gather_text if group else one_rank
            loaded = load_model(files, device, dtype, kernels, report, gather, **settings)
        for line in kernels.describe() if not (rendezvous and rendezvous.rank) else ():
            log.info("kernels: %s", line)
        _check_kernels(kernels, config)
        engine = _build_engine(loaded, document, config, gpu_share, decodes, allocate, group)
    except BackendError as error:
        raise ConfigError(str(error)) from None
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            "the model, one step and the cache (--chunk-size, --cache-tokens, --max-seqs) do not "
            f"fit in GPU memory: {str(error).partition(' is free')[0]} is free"
        ) from None
    return engine, loaded


def _check_kernels(kernels: Kernels, config: EngineConfig) -> None:
    began, device = time.monotonic(), kernels.device
    most_tokens = config.chunk_size or CHUNK_SIZES[device.type]
    cases = 0
    for finding in check_kernels(kernels.take_bindings(), device, config.page_size, most_tokens):
        if not finding.passed:
            raise ConfigError(
                f"the self-check failed on {target_of(device).name}: {finding}. `disagg verify "
                "--kernels` checks them all, and --kernel OP=BACKEND chooses another backend"
            )
        cases += 1
    if cases:
        seconds = time.monotonic() - began
        log.info("kernels: %d cases agree with their references (%.1f s)", cases, seconds)


def _build_engine(
    loaded: LoadedModel,
    document: Mapping[str, Any],
    config: EngineConfig,
    gpu_share: float,
    decodes: bool,
    allocate: Allocate,
    group: ProcessGroup | None,
) -> Engine:
    model = loaded.model
    layout = model.cache_layout(config.page_size)
    chunk_size = config.chunk_size or CHUNK_SIZES[model.device.type]
    drafts = most_drafts(config.speculative_tokens) if decodes else 0
    auto = bool(drafts) and config.speculative_tokens == "auto"
    seqs = config.max_seqs or MOST_SEQS
    share = gpu_share * config.gpu_memory_utilization
    budget, step_bytes = measure_budget(model, layout, chunk_size, seqs, drafts, share)
    sizes = size_cache(config, layout, model.max_positions, budget)
    sizes = Sizes(*group.minimum(sizes)) if group else sizes  # the same numbers on every rank
    pages, slots, max_model_len, snapshots, _ = sizes
    check_host_memory(host_bytes := pages * layout.host_page_bytes)
    cache = CachePools(layout, pages, slots, model.device, snapshots, allocate, 1 + drafts)
    held = f"{pages * layout.page_size} tokens, {slots} requests and {snapshots} snapshots"
    size = f"{cache.memory.nbytes >> 20} MiB"
    size += f" and {host_bytes >> 20} MiB on the host" if host_bytes else ""
    dtype = str(model.dtype).removeprefix("torch.")
    log.info("%s on %s; KV cache for %s, %s", dtype, model.device.type, held, size)
    runner = ModelRunner(model, cache, drafts)
    tiers = NO_TIERS
    if not config.no_prefix_cache:
        role: Role = "decode" if decodes else "prefill"
        runner.mover, tiers = build_tiers(config, loaded, document, cache, role, gpu_share, group)
    graphs = _can_capture(model) and not config.enforce_eager
    if group.minimum([graphs])[0] if group else graphs:
        runner.forward_pass.capture_short_steps(chunk_size + slots * (1 + drafts) * decodes)
        if decodes:
            runner.forward_pass.capture_graphs(max_model_len, AUTO_DRAFTS if auto else {0, drafts})
        torch.cuda.empty_cache()
    if drafts:
        source = "the MTP layer" if model.has_draft else "n-grams, as there is no MTP layer"
        log.info("speculative decoding: draft tokens come from %s", source)
    # PyTorch keeps this block and cuts steps' tensors from it, so none has to ask the driver.
    torch.empty(step_bytes, dtype=torch.uint8, device=model.device)
    prefix_cache = not config.no_prefix_cache
    return Engine(runner, chunk_size, max_model_len, prefix_cache, group, tiers, auto)


def _can_capture(model: Model) -> bool:
    """The reference backend reads lengths on the host, so its steps cannot be replayed."""
    return model.device.type == "cuda" and not model.kernels.uses("reference")


def model_settings(config: EngineConfig) -> dict[str, Any]:
    """The settings that a model is built with, whether it is loaded or only outlined."""
    return dict(
        kv_cache_dtype=config.kv_cache_dtype,
        kv_scale_format=config.kv_scale_format,
        quantization=config.quantization,
        drafts=bool(config.speculative_tokens),
        on_host=bool(config.host_cache_gib),
    )


def choose_device(name: str) -> torch.device:
    """Resolves --device. `auto` takes the CPU only on a machine that shows no GPU."""
    if name == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if name == "cuda":
        raise ConfigError(f"--device cuda: PyTorch {torch.__version__} finds no GPU")
    hidden = any(
        os.environ.get(f"{kind}_VISIBLE_DEVICES") in ("", "-1") for kind in ("CUDA", "HIP")
    )
    if not hidden and (files := [file for pattern in GPU_FILES for file in glob(pattern)]):
        raise ConfigError(
            f"this machine has a GPU ({files[0]}) that PyTorch {torch.__version__} cannot use: its "
            "driver may be too old, or PyTorch built for another device. --device cpu does without"
        )
    return torch.device("cpu")


def choose_dtype(name: str, on_cpu: bool, document: Mapping[str, Any]) -> torch.dtype:
    """Resolves --dtype; `document` is config.json. Most CPUs are far faster in fp32 than bf16."""
    if name == "auto":
        stored = document.get("dtype") or document.get("torch_dtype")
        name = "float32" if on_cpu or stored == "float32" else "bfloat16"
    return getattr(torch, name)
