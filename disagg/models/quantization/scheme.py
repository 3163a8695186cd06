"""Parses config.json's quantization_config, and refuses what is not implemented."""

from collections.abc import Callable
from typing import NamedTuple

from disagg.common.errors import ConfigError
from disagg.models.fields import Fields
from disagg_kernels.quantized.matrix import Encoding


class Format(NamedTuple):
    """The rows and columns that share a scale. None is all of them."""

    rows: int | None
    columns: int | None
    encoding: Encoding = "fp8"

    @property
    def four_bit(self) -> bool:
        return self.encoding != "fp8"

    def block_of(self, rows: int, columns: int) -> tuple[int, int]:
        return self.rows or rows, self.columns or columns

    def grid_of(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of a matrix's scales."""
        high, wide = self.block_of(rows, columns)
        return -(-rows // high), -(-columns // wide)


TENSOR, CHANNEL = Format(None, None), Format(1, None)
MXFP4, NVFP4 = Format(1, 32, "mxfp4"), Format(1, 16, "nvfp4")
_Targets = dict[Format, tuple[str, ...]]
_LINEARS, _EXPERTS = ("Linear",), (r"re:.*\.experts\.",)
_IGNORING = "ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules"


class Scheme(NamedTuple):
    """The formats that a checkpoint declares, and the modules that each applies to. Loading takes
    each matrix in whichever of the formats its tensors have. The patterns of module names serve
    only to foretell that without the tensors."""

    targets: _Targets
    ignored: tuple[str, ...] = ()


def read_scheme(config: Fields) -> Scheme:
    if not config.get("quantization_config"):
        return Scheme({})
    section = config.section("quantization_config")
    readers: dict[str, Callable[[Fields], _Targets]] = {
        "fp8": _fp8,
        "compressed-tensors": _compressed_tensors,
        "fbgemm_fp8": lambda _: {CHANNEL: _LINEARS},
        "modelopt": _modelopt,
        "mxfp4": lambda _: {MXFP4: _EXPERTS},
    }
    reader = readers.get(str(section.get("quant_method")))
    if reader is None:
        raise section.error("quant_method", f"is not implemented; these are: {', '.join(readers)}")
    ignored = tuple(name for key in _IGNORING for name in _names(section, key))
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


def _fp8(section: Fields) -> _Targets:
    section.only("fmt", "e4m3")
    section.only("scale_fmt", "ue8m0", "float", "float32")
    section.only("activation_scheme", "dynamic", "static")
    targets: _Targets = {}
    for key in ("store_dtype", "expert_dtype"):
        section.only(key, "fp8", "mxfp4")
        if section.get(key) == "mxfp4":
            targets[MXFP4] = _EXPERTS
    if section.get("weight_block_size") is None:
        return targets | {CHANNEL: _LINEARS, TENSOR: _LINEARS}
    return targets | {_blocks(section, "weight_block_size"): _LINEARS}


def _modelopt(section: Fields) -> _Targets:
    formats = {
        "FP8": TENSOR,
        "FP8_PER_CHANNEL_PER_TOKEN": CHANNEL,
        "NVFP4": NVFP4,
        "W4A16_NVFP4": NVFP4,
    }
    if (found := formats.get(str(section.get("quant_algo")))) is None:
        raise section.error("quant_algo", "is not implemented")
    return {found: _LINEARS}


def _compressed_tensors(section: Fields) -> _Targets:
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
    targets: _Targets = {}
    groups = section.section("config_groups")
    for name in section.get("config_groups") or {}:
        group = groups.section(name)
        group.only("format", *packings)
        if group.get("weights"):
            found = _weights_format(group.section("weights"))
            targets[found] = targets.get(found, ()) + (_names(group, "targets") or _LINEARS)
    if not targets and section.get("format") == "mxfp4-pack-quantized":
        return {MXFP4: _EXPERTS}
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
        return _blocks(weights, "block_structure")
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


def _blocks(section: Fields, key: str) -> Format:
    sides = section.get(key)
    is_pair = isinstance(sides, list) and len(sides) == 2
    if not is_pair or not all(type(n) is int and n > 0 and n.bit_count() == 1 for n in sides):
        raise section.error(key, "must be two powers of two")
    return Format(*sides)


def _names(section: Fields, key: str) -> tuple[str, ...]:
    names = section.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise section.error(key, "must be a list of module names")
    return tuple(names)
