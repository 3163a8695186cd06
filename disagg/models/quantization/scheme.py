"""Parses config.json's quantization_config, and refuses what is not implemented."""

from collections.abc import Callable
from typing import NamedTuple

from disagg.common.errors import ConfigError
from disagg.models.fields import Fields
from disagg.models.quantization import quark
from disagg.models.quantization.formats import (
    CHANNEL,
    EXPERTS,
    LINEARS,
    MXFP4,
    NVFP4,
    TENSOR,
    Format,
    Targets,
    read_blocks,
    read_names,
)

_IGNORING = "ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude"


class Scheme(NamedTuple):
    """The formats that a checkpoint declares, and the modules that each applies to. Loading takes
    each matrix in whichever of the formats its tensors have. The patterns of module names serve
    only to foretell that without the tensors."""

    targets: Targets
    ignored: tuple[str, ...] = ()


def read_scheme(config: Fields) -> Scheme:
    if not config.get("quantization_config"):
        return Scheme({})
    section = config.section("quantization_config")
    readers: dict[str, Callable[[Fields], Targets]] = {
        "fp8": _fp8,
        "compressed-tensors": _compressed_tensors,
        "fbgemm_fp8": lambda _: {CHANNEL: LINEARS},
        "modelopt": _modelopt,
        "mxfp4": lambda _: {MXFP4: EXPERTS},
        "quark": quark.read_targets,
    }
    unnamed = "modelopt" if section.get("quant_algo") else None  # as its older versions write it
    reader = readers.get(str(section.get("quant_method", unnamed)))
    if reader is None:
        raise section.error("quant_method", f"is not implemented; these are: {', '.join(readers)}")
    ignored = tuple(name for key in _IGNORING for name in read_names(section, key))
    return Scheme(reader(section), ignored)


def quantizes_while_loading(quantization: str | None, scheme: Scheme) -> bool:
    """From --quantization. A checkpoint that is fp8 already is served as it is."""
    if quantization not in (None, "fp8"):
        raise ConfigError(f"--quantization {quantization} is not implemented; fp8 is")
    for found in scheme.targets:
        if quantization and found.four_bit:
            name = found.encoding.upper()
            raise ConfigError(
                f"--quantization fp8 is for a 16-bit checkpoint, and this one is {name}"
            )
    return bool(quantization) and not scheme.targets


def _fp8(section: Fields) -> Targets:
    section.only("fmt", "e4m3")
    section.only("scale_fmt", "ue8m0", "float", "float32")
    section.only("activation_scheme", "dynamic", "static")
    targets: Targets = {}
    for key in ("store_dtype", "expert_dtype", "routed_experts_quant_method"):
        section.only(key, "fp8", "mxfp4")
        if section.get(key) == "mxfp4":
            targets[MXFP4] = EXPERTS
    if section.get("weight_block_size") is None:
        return targets | {CHANNEL: LINEARS, TENSOR: LINEARS}
    return targets | {read_blocks(section, "weight_block_size"): LINEARS}


def _modelopt(section: Fields) -> Targets:
    if section.get("quant_algo") != "MIXED_PRECISION":
        return {_modelopt_format(section): LINEARS}
    if not section.get("quantized_layers"):
        raise section.error("quantized_layers", "must give the format of each quantized module")
    modules = section.section("quantized_layers")
    targets: Targets = {}
    for name in section.get("quantized_layers"):
        found = _modelopt_format(modules.section(name))
        targets[found] = (*targets.get(found, ()), name)
    return targets


def _modelopt_format(section: Fields) -> Format:
    formats = {
        "FP8": TENSOR,
        "FP8_PER_CHANNEL_PER_TOKEN": CHANNEL,
        "NVFP4": NVFP4,
        "W4A16_NVFP4": NVFP4,
    }
    if (found := formats.get(str(section.get("quant_algo")))) is None:
        raise section.error("quant_algo", "is not implemented")
    if found.four_bit:
        section.only("group_size", found.columns)
    return found


def _compressed_tensors(section: Fields) -> Targets:
    packings = (
        "float-quantized",
        "naive-quantized",
        "mxfp4-pack-quantized",
        "nvfp4-pack-quantized",
        "pack-quantized",
    )
    section.only("format", *packings, "mixed-precision", "dense")
    section.only("transform_config", {})
    section.section("sparsity_config").only("format", "dense")
    cache = section.section("kv_cache_scheme")
    for key, value in (("type", "float"), ("num_bits", 8), ("strategy", "tensor")):
        cache.only(key, value)
    targets: Targets = {}
    groups = section.section("config_groups")
    for name in section.get("config_groups") or {}:
        group = groups.section(name)
        group.only("format", *packings)
        if group.get("weights"):
            found = _weights_format(group.section("weights"))
            targets[found] = targets.get(found, ()) + (read_names(group, "targets") or LINEARS)
    if not targets and section.get("format") == "mxfp4-pack-quantized":
        return {MXFP4: EXPERTS}
    described = section.get("config_groups") or section.get("kv_cache_scheme")
    if not described and section.get("format") in packings:
        raise section.error("config_groups", "must say how the weights are quantized")
    return targets


def _weights_format(weights: Fields) -> Format:
    weights.only("symmetric", True)
    weights.only("actorder", False, "weight", "static")
    weights.only("num_bits", 4, 8)
    if weights.count("num_bits") == 4:
        return _four_bit_format(weights)
    weights.only("type", "float")
    weights.only("strategy", "tensor", "channel", "block")
    if weights.get("strategy") == "block":
        return read_blocks(weights, "block_structure")
    return CHANNEL if weights.get("strategy") == "channel" else TENSOR


def _four_bit_format(weights: Fields) -> Format:
    weights.only("type", "float", "int")
    if weights.get("type") == "int":
        weights.only("strategy", "group")
        weights.only("group_size", 32, 64, 128)
        return Format(1, weights.count("group_size"), "int4")
    weights.only("strategy", "group", "tensor_group")
    found = NVFP4 if weights.get("strategy") == "tensor_group" else MXFP4
    weights.only("group_size", found.columns)
    return found
