"""The model loader: from a checkpoint folder to a model on a device."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from disagg.common import hub
from disagg.common.errors import ModelError
from disagg.distributed.tensor_parallel import ONE_RANK, Ranks
from disagg.kv_cache.format import CacheFormat, choose_format
from disagg.models import unimplemented
from disagg.models.checkpoint import FLOATS, Checkpoint
from disagg.models.families import FAMILIES
from disagg.models.family import Family
from disagg.models.fields import Fields
from disagg.models.model import Model
from disagg.models.quantization.scheme import quantizes_while_loading, read_scheme
from disagg.models.quantization.stored import read_quantized
from disagg.models.scope import Scope
from disagg_kernels.backends import Kernels
from disagg_kernels.targets import e4m3_of


class LoadedModel(NamedTuple):
    model: Model
    weights_digest: str
    config_digest: str
    cache_format: CacheFormat


def load_model(
    folder: Path,
    device: torch.device,
    dtype: torch.dtype,
    kernels: Kernels,
    on_progress: Callable[[float], None] | None = None,
    *,
    kv_cache_dtype: str = "auto",
    kv_scale_format: str = "auto",
    quantization: str | None = None,
    ranks: Ranks = ONE_RANK,
    drafts: bool = False,
    on_host: bool = False,
) -> LoadedModel:
    """Loads this rank's shard of the model. It calls no collective, and the digests are those of
    the whole model."""
    family, config = read_family(hub.read_json(folder / "config.json"))
    unimplemented.check_before_loading(config, family.activations)
    cache_format = cache_format_for(family, kernels, kv_cache_dtype, kv_scale_format)
    scheme = read_scheme(config)
    to_fp8 = quantizes_while_loading(quantization, scheme)
    checkpoint = Checkpoint(folder, on_progress)
    root = Scope(
        checkpoint,
        kernels,
        device,
        dtype,
        cache_format,
        ranks=ranks,
        read_quantized=partial(read_quantized, checkpoint, scheme),
        to_fp8=to_fp8,
        drafts=drafts,
        on_host=on_host,
    )
    model = family.build(root, config)
    unimplemented.check_unread_keys(config)
    unimplemented.check_unread_tensors(checkpoint.unread(), len(model.blocks))
    settings = xxhash.xxh3_128_hexdigest(json.dumps(config.read(), sort_keys=True).encode())
    suffix = "+fp8" if to_fp8 else ""
    return LoadedModel(model, checkpoint.digest() + suffix, settings + suffix, cache_format)


def cache_format_for(family: Family, kernels: Kernels, dtype: str, scales: str) -> CacheFormat:
    """Resolves --kv-cache-dtype and --kv-scale-format for the kernels' device."""
    cache_format = choose_format(dtype, scales, family.scale_format, e4m3_of(kernels.device))
    if cache_format.in_8_bits:
        kernels.require_fp8(f"--kv-cache-dtype {dtype}")
    return cache_format


def read_family(document: Mapping[str, Any]) -> tuple[Family, Fields]:
    name = document.get("model_type")
    family = FAMILIES.get(str(name).removesuffix("_text"))
    if family is None:
        raise ModelError(
            f"model_type {name!r} is not implemented; these are: {', '.join(FAMILIES)}"
        )
    values = dict(document)
    if text := document.get("text_config"):
        if not isinstance(text, dict):
            raise Fields(document).error("text_config", "must be an object")
        outer = ("quantization_config", "tie_word_embeddings")
        values = text | {key: document[key] for key in outer if document.get(key)}
    return family, Fields(values, family.defaults, family.aliases)


def dequantized_tensors(folder: Path, dtype: torch.dtype) -> dict[str, Tensor] | None:
    """A quantized checkpoint as a plain one, for an oracle to load. None if it is plain already."""
    scheme = read_scheme(read_family(hub.read_json(folder / "config.json"))[1])
    if not scheme.targets:
        return None
    checkpoint, tensors = Checkpoint(folder), {}
    for name in checkpoint.unread():
        module, _, kind = name.rpartition(".")
        shape, stored = checkpoint.shape_of(name), checkpoint.dtype_of(name)
        if kind in ("weight", "weight_packed") and stored not in FLOATS:
            columns = shape[1] * (1 if stored.is_floating_point else 2)
            matrix = read_quantized(checkpoint, scheme, module, shape[0], columns)
            assert matrix
            tensors[f"{module}.weight"] = matrix.dequantized(dtype)
        elif not kind.startswith("weight_scale"):
            tensors[name] = checkpoint.read(name, shape)
    return tensors
