"""Quantized copies of a checkpoint, as publishers write them, each beside an fp32 twin that holds
the numbers which the copy stands for. The twin is what an oracle loads."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

E4M3, E2M1 = torch.float8_e4m3fn, torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
PROJECTIONS = r".*layers\.\d+\..*(_proj(_qkvz?|_z)?|_mqa|\.w[123k]|\.wq_b|\.dense)\.weight"
EXPERTS = r".*\.experts\.\d+\..*\.weight"


def compressed(packing, weights, targets=("Linear",)):
    group = dict(targets=list(targets), weights=dict(type="float", symmetric=True) | weights)
    groups = dict(group_0=group)
    return dict(quant_method="compressed-tensors", format=packing, config_groups=groups)


def blocks(side):
    return dict(quant_method="fp8", fmt="e4m3", weight_block_size=[side, side])


CONFIGS = {
    "block": blocks(128),
    "small-block": blocks(16),  # so that tiny matrices have many, and partial ones
    "exponents": blocks(32) | dict(scale_fmt="ue8m0"),
    "tensor": dict(quant_method="fp8", activation_scheme="static"),
    "channel": compressed("float-quantized", dict(num_bits=8, strategy="channel")),
    "mxfp4": compressed(
        "mxfp4-pack-quantized",
        dict(num_bits=4, strategy="group", group_size=32),
        [r"re:.*\.experts\..*"],
    ),
    "nvfp4": dict(quant_method="modelopt", quant_algo="NVFP4"),
    "nvfp4-divided": compressed(
        "nvfp4-pack-quantized", dict(num_bits=4, strategy="tensor_group", group_size=16)
    ),
    "int4": compressed(
        "pack-quantized",
        dict(type="int", num_bits=4, strategy="group", group_size=32),
        [r"re:.*\.experts\..*"],
    ),
}


def _fp8(weight, high, wide, scale_of=lambda largest: largest / 448):
    """Block by block, with no reshaping to share a mistake with the loader."""
    values, numbers = torch.empty_like(weight, dtype=E4M3), torch.empty_like(weight)
    tops, lefts = range(0, weight.shape[0], high), range(0, weight.shape[1], wide)
    scales = torch.empty(len(tops), len(lefts))
    for i, top in enumerate(tops):
        for j, left in enumerate(lefts):
            at = slice(top, top + high), slice(left, left + wide)
            scales[i, j] = scale_of(weight[at].abs().max().double())
            values[at] = (weight[at] / scales[i, j]).clamp(-448, 448).to(E4M3)
            numbers[at] = values[at].float() * scales[i, j]
    return values, scales, numbers


def _by_rows(weight):
    scales = (weight.abs().amax(1, keepdim=True).double() / 448).float()
    values = (weight / scales).clamp(-448, 448).to(E4M3)
    return values, scales, values.float() * scales


def _e2m1(groups, scales):
    """The packed codes, and the numbers that they stand for."""
    codes = ((groups.abs() / scales)[..., None] - E2M1).abs().argmin(-1)
    numbers = (E2M1[codes] * groups.sign() * scales).flatten(1)
    codes = (codes + 8 * (groups < 0)).flatten(1)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).byte(), numbers


def _mxfp4(weight):
    groups = weight.unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(2, keepdim=True) / 6).log2().ceil()
    packed, numbers = _e2m1(groups, exponents.exp2())
    return dict(weight_packed=packed, weight_scale=(exponents[..., 0] + 127).byte()), numbers


def _nvfp4(weight, divided):
    groups, factor = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2) / 6 / factor).clamp_max(448).to(E4M3)
    packed, numbers = _e2m1(groups, scales.float()[..., None] * factor)
    if divided:
        rest = dict(weight_global_scale=1 / factor[None], input_global_scale=torch.ones(1))
        return dict(weight_packed=packed, weight_scale=scales) | rest, numbers
    rest = dict(weight_scale_2=factor, input_scale=torch.ones(()))
    return dict(weight=packed, weight_scale=scales) | rest, numbers


def _int4(weight):
    groups = weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2, keepdim=True) / 7.5).bfloat16()
    values = (groups / scales).round().clamp(-8, 7)
    words = ((values.long() + 8).view(len(weight), -1, 8) << 4 * torch.arange(8)).sum(2).int()
    tensors = dict(weight_packed=words, weight_scale=scales[..., 0])
    return tensors | dict(weight_shape=torch.tensor(weight.shape)), (values * scales).flatten(1)


def _quantize(scheme, weight):
    """The module's tensors, and the numbers that they stand for."""
    if scheme == "mxfp4":
        return _mxfp4(weight)
    if scheme == "int4":
        return _int4(weight)
    if scheme.startswith("nvfp4"):
        return _nvfp4(weight, divided=scheme != "nvfp4")
    if scheme == "channel":
        values, scales, numbers = _by_rows(weight)
        return dict(weight=values, weight_scale=scales), numbers
    if scheme == "tensor":
        values, scales, numbers = _fp8(weight, *weight.shape)
        return dict(weight=values, weight_scale=scales[0, 0], input_scale=torch.ones(())), numbers
    sides = CONFIGS[scheme]["weight_block_size"]
    if scheme == "exponents":
        values, scales, numbers = _fp8(weight, *sides, lambda x: (x / 448).log2().ceil().exp2())
        return dict(weight=values, weight_scale_inv=(scales.log2() + 127).byte()), numbers
    values, scales, numbers = _fp8(weight, *sides)
    return dict(weight=values, weight_scale_inv=scales), numbers


def make(source, out, scheme, spared=(), extra=None):
    """The quantized folder and its twin. Modules whose names end in one of `spared` stay as they
    are, and are listed in the config. `extra` tensors go to the quantized copy alone."""
    folder, twin = (shutil.copytree(source, Path(out) / name) for name in (scheme, "twin"))
    stored, plain, ignored = dict(extra or {}), {}, ["lm_head"]
    for name, tensor in load_file(Path(source) / "model.safetensors").items():
        module, tensors = name.removesuffix(".weight"), None
        if module.endswith(tuple(spared)):
            ignored.append(module)
        elif re.fullmatch(EXPERTS if scheme in ("mxfp4", "int4") else PROJECTIONS, name):
            is_query = name.endswith("_res_proj.weight")  # a vector, in Kimi-K3
            tensors, tensor = (None, tensor) if is_query else _quantize(scheme, tensor)
        stored |= {f"{module}.{k}": v for k, v in tensors.items()} if tensors else {name: tensor}
        plain[name] = tensor
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    save_file(plain, twin / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    listing = "modules_to_not_convert" if CONFIGS[scheme]["quant_method"] == "fp8" else "ignore"
    config["quantization_config"] = CONFIGS[scheme] | {listing: ignored}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, twin


def make_mixed(source, out, schemes):
    """As `make`, with the scheme of the first pattern that a matrix's name has, and with the config
    left as it is. Only compressed-tensors has `weight_packed` and DeepSeek `weight_scale_inv`."""
    folder, twin = (shutil.copytree(source, Path(out) / name) for name in ("mixed", "twin"))
    stored, plain = {}, {}
    for name, tensor in load_file(Path(source) / "model.safetensors").items():
        scheme = next((s for pattern, s in schemes.items() if re.search(pattern, name)), None)
        if scheme and tensor.dim() == 2:
            tensors, plain[name] = _quantize(scheme, tensor)
            for kind, x in tensors.items():
                kind = kind.removesuffix("_packed").removesuffix("_inv")
                stored[name.removesuffix("weight") + kind] = x.squeeze()
        else:
            stored[name] = plain[name] = tensor
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    save_file(plain, twin / "model.safetensors", metadata={"format": "pt"})
    return folder, twin
