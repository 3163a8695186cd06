"""The model loader: from a checkpoint folder to a model on a device."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from disagg.common import hub
from disagg.common.errors import ModelError
from disagg.kv_cache.format import CacheFormat, choose_format
from disagg.models import unimplemented
from disagg.models.checkpoint import Checkpoint
from disagg.models.families import FAMILIES
from disagg.models.family import Family
from disagg.models.fields import Fields
from disagg.models.model import Model
from disagg.models.quantization.scheme import quantizes_while_loading, read_scheme
from disagg.models.quantization.stored import read_quantized
from disagg.models.scope import Scope
from disagg.models.weights_digest import AllGather, one_rank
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
    all_gather: AllGather = one_rank,
    **settings: Any,
) -> LoadedModel:
    """Loads this rank's shard, with the digests of what all the ranks of `all_gather` load."""
    document = hub.config_in(folder)
    family, declared = read_family(document)  # what cannot be served is named before any weight
    unimplemented.check_before_loading(declared, family.activations)
    read_scheme(declared)
    checkpoint = Checkpoint(folder, on_progress, all_gather)
    root = Scope(checkpoint, kernels, device, dtype)
    read = partial(read_quantized, checkpoint)
    model, config, root = build_model(document, root, read, **settings)
    weights = checkpoint.digest()
    unimplemented.check_unread_tensors(checkpoint.unread(), model.layer_count)
    digest = xxhash.xxh3_128_hexdigest(json.dumps(config.read(), sort_keys=True).encode())
    suffix = "+fp8" if root.to_fp8 else ""
    return LoadedModel(model, weights + suffix, digest + suffix, root.cache_format)


def build_model(
    document: Mapping[str, Any],
    root: Scope,
    read: Callable[..., Any],
    kv_cache_dtype: str = "auto",
    kv_scale_format: str = "auto",
    quantization: str | None = None,
    **settings: Any,
) -> tuple[Model, Fields, Scope]:
    """Builds config.json's model. `read` reads quantized weights; `settings` are Scope's fields."""
    family, config = read_family(document)
    unimplemented.check_before_loading(config, family.activations)
    e4m3, scheme = e4m3_of(root.kernels.device), read_scheme(config)
    cache_format = choose_format(kv_cache_dtype, kv_scale_format, family.scale_format, e4m3)
    if cache_format.in_8_bits:
        root.kernels.require_fp8(f"--kv-cache-dtype {kv_cache_dtype}")
    root = replace(root, cache_format=cache_format, read_quantized=partial(read, scheme))
    root = replace(root, to_fp8=quantizes_while_loading(quantization, scheme), **settings)
    model = family.build(root, config)
    unimplemented.check_unread_keys(config)
    return model, config, root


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
        outer = "quantization_config", "tie_word_embeddings", *unimplemented.OTHER_QUANTIZATION
        values = text | {key: document[key] for key in outer if document.get(key)}
    return family, Fields(values, family.defaults, family.aliases)
