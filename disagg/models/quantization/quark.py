"""Parses the quantization_config of AMD's Quark."""

from disagg.models.fields import Fields
from disagg.models.quantization.formats import (
    CHANNEL,
    LINEARS,
    MXFP4,
    TENSOR,
    Format,
    Targets,
    read_blocks,
)


def read_targets(section: Fields) -> Targets:
    """A module's format is that of its name, else that of its type, else the global one."""
    section.section("export").only("weight_format", "real_quantized")
    algorithms = section.get("algo_config") or []
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        # The others only change the weights. These may also rotate the activations.
        if isinstance(algorithm, dict) and algorithm.get("name") in ("rotation", "quarot"):
            raise section.error("algo_config", "is not implemented")
    targets: Targets = {}
    by_name, by_type = map(section.section, ("layer_quant_config", "layer_type_quant_config"))
    for pattern in section.get("layer_quant_config") or {}:
        if found := _format(by_name.section(pattern)):
            targets[found] = (*targets.get(found, ()), pattern)
    typed = by_type.get("Linear")
    if found := _format(
        by_type.section("Linear") if typed else section.section("global_quant_config")
    ):
        targets.pop(found, None)  # it must come last
        targets[found] = LINEARS
    return targets


def _format(module: Fields) -> Format | None:
    module.only("bias")
    if not module.get("weight"):
        return None
    weight = module.section("weight")
    weight.only("symmetric", True)
    weight.only("is_scale_quant", False)
    if weight.get("dtype") == "fp4":
        for key, value in dict(qscheme="per_group", group_size=32, scale_format="e8m0").items():
            if weight.get(key) != value:
                raise weight.error(key, "is not implemented")
        return MXFP4
    if weight.get("dtype") != "fp8_e4m3":
        raise weight.error("dtype", "is not implemented")
    if weight.get("qscheme") == "per_block":
        return read_blocks(weight, "block_size")
    weight.only("qscheme", "per_tensor", "per_channel")
    if weight.get("qscheme") != "per_channel":
        return TENSOR
    weight.only("ch_axis", 0)
    return CHANNEL
