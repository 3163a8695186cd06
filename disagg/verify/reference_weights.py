"""Reads a checkpoint's tensors for transformers' modules, a layer at a time.

It shares the decoding of number formats with the loader, but no naming, merging or sharding.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from disagg.common import hub
from disagg.common.errors import DisaggError
from disagg.models.checkpoint import FLOATS, Checkpoint
from disagg.models.loader import read_family
from disagg.models.quantization.scheme import read_scheme
from disagg.models.quantization.stored import read_quantized
from disagg_kernels.quantized.matrix import Quantized

Stored = Tensor | Quantized
# A stored tensor and whether it is a projection's -> its value in fp32, and whether that is in fp8.
Convert = Callable[[Stored, bool], tuple[Tensor, bool]]

_BODIES = "model.", "model.language_model.", "language_model.model."
# From the publishers' names to those of transformers' modules.
_RENAMES = [
    (re.compile(pattern), name)
    for pattern, name in {
        r"^attention\.": "self_attn.",
        r"^self_attn\.dense\.": "self_attn.o_proj.",
        r"^block_sparse_moe\.": "mlp.",
        r"^hc_(attn|ffn)_": r"\1_hc.",
        r"\.expert_bias$": ".e_score_correction_bias",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    }.items()
]


class Files:
    def __init__(self, folder: Path) -> None:
        self.document = hub.config_in(folder)
        self.scheme = read_scheme(read_family(self.document)[1])
        self.checkpoint = Checkpoint(folder, hashed=False)
        self._names = self.checkpoint.unread()
        self._body = next((x for x in _BODIES if self.checkpoint.has(x + "layers")), _BODIES[0])

    def read(self, prefix: str, device: torch.device) -> dict[str, Stored]:
        """Every tensor under `prefix`, as it is stored, by the rest of its name."""
        found: dict[str, Stored] = {}
        for name in (name for name in self._names if name.startswith(prefix)):
            module, _, kind = name.rpartition(".")
            if kind.startswith(("weight_scale", "weight_global_scale", "weight_shape")):
                continue
            shape, dtype = self.checkpoint.shape_of(name), self.checkpoint.dtype_of(name)
            if kind in ("weight", "weight_packed") and dtype not in FLOATS:
                columns = shape[1] * (1 if dtype.is_floating_point else 2 * dtype.itemsize)
                matrix = read_quantized(self.checkpoint, self.scheme, module, shape[0], columns)
                assert matrix
                moved = matrix.with_tensors(*(x.to(device) for x in matrix.tensors))
                found[f"{module}.weight".removeprefix(prefix)] = moved
            else:
                found[name.removeprefix(prefix)] = self.checkpoint.read(name, shape).to(device)
        return found

    def module(self, name: str, device: torch.device) -> dict[str, Stored]:
        """The tensors of one of the decoder's modules, under transformers' names."""
        renamed = {}
        for key, tensor in self.read(f"{self._body}{name}.", device).items():
            for pattern, replacement in _RENAMES:
                key = pattern.sub(replacement, key)
            renamed[key] = tensor
        return renamed

    def embedding(self) -> Tensor:
        """A view of the file."""
        cpu = torch.device("cpu")
        stored = (self.module("embed_tokens", cpu) or self.module("word_embeddings", cpu))["weight"]
        return widened(stored) if isinstance(stored, Quantized) else stored

    def head(self, device: torch.device) -> Tensor:
        heads = (self.read(f"{root}lm_head.", device) for root in ("", "language_model."))
        own = next(filter(None, heads), None)
        return widened(own["weight"] if own else self.embedding().to(device))


def widened(stored: Stored) -> Tensor:
    return stored.dequantized(torch.float32) if isinstance(stored, Quantized) else stored.float()


def fill(
    module: nn.Module, stored: Mapping[str, Stored], convert: Convert, in_fp32: list[str]
) -> None:
    """Gives a module on the meta device its weights. Those that `in_fp32` names are not narrowed.
    A weight gets the attribute `in_fp8`."""
    for name, empty in module.state_dict().items():
        path, _, attribute = name.rpartition(".")
        owner = module.get_submodule(path)
        dtype = torch.float32 if any(part in name for part in in_fp32) else empty.dtype
        delattr(owner, attribute)
        if path.endswith(".experts"):
            load = partial(_expert, stored, name, convert, dtype)
            setattr(owner, attribute, _Stack(load))
            continue
        key = name.replace("forget_gate.", "")
        is_split = key not in stored and "conv1d" in key
        keys = [key.replace("conv1d", f"{x}_conv1d") for x in "qkv"] if is_split else [key]
        pieces = [_named(stored, each) for each in keys]
        weight = _joined(pieces, convert, isinstance(owner, nn.Linear), dtype, empty.shape)
        setattr(owner, attribute, weight)


class _Stack:
    """Stands in for a stack of experts, which in fp32 might not fit. One is converted at a time."""

    def __init__(self, load: Callable[[int], Tensor]) -> None:
        self._load = load

    def __getitem__(self, expert: Tensor | int) -> Tensor:
        return self._load(int(expert))


def _expert(
    stored: Mapping[str, Stored], name: str, convert: Convert, dtype: torch.dtype, expert: int
) -> Tensor:
    if isinstance(stack := stored.get(name), Tensor):
        return _joined([stack[expert]], convert, True, dtype)
    path, _, attribute = name.rpartition(".")
    kinds = attribute.removesuffix("_proj").split("_")  # gate and up, or down
    pieces = [_named(stored, f"{path}.{expert}.{kind}_proj.weight") for kind in kinds]
    return _joined(pieces, convert, True, dtype)


def _joined(
    pieces: list[Stored],
    convert: Convert,
    projects: bool,
    dtype: torch.dtype,
    shape: torch.Size | None = None,
) -> Tensor:
    values, in_fp8 = zip(*(convert(piece, projects) for piece in pieces), strict=True)
    weight = (values[0] if len(values) == 1 else torch.cat(values)).to(dtype)
    weight = weight.view(shape or weight.shape)
    vars(weight)["in_fp8"] = any(in_fp8)
    return weight


def _named(stored: Mapping[str, Stored], name: str) -> Stored:
    if name not in stored:
        raise DisaggError(f"transformers cannot load this checkpoint: a layer lacks {name}")
    return stored[name]
