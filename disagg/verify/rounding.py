"""Makes transformers round to fp8 where a worker does, so that it shows what that rounding costs.

Keys are rounded before RoPE and pooling, where a hook can reach them. That gives errors of the same
size as a worker's, not the same bits.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from disagg.verify.reference_weights import Stored, widened
from disagg_kernels.indexer import hadamard, rotates
from disagg_kernels.packing import E4M3, E4M3_MAX, TILE
from disagg_kernels.quantized.matrix import Quantized


class Rounding(NamedTuple):
    """What a worker rounds to fp8, besides what its checkpoint stores so."""

    weights: bool = False
    inputs: bool = False  # of products with fp8 weights
    cache: bool = False

    def convert(self, stored: Stored, projects: bool) -> tuple[Tensor, bool]:
        """A tensor's value in fp32, and whether it is an fp8 matrix."""
        value = widened(stored)
        if isinstance(stored, Quantized):
            return value, not stored.four_bit
        if self.weights and projects and value.dim() == 2:
            return _rounded(value, value.shape[1]), True
        return value, False


class RoundedInputs(TorchFunctionMode):
    """Rounds the input of each product whose weight is marked `in_fp8`."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and getattr(args[1], "in_fp8", False):
            args = _rounded(args[0], TILE), *args[1:]
        return func(*args, **kwargs or {})


def round_cache(layer: nn.Module, stored: Mapping[str, Stored]) -> None:
    """Hooks the modules whose outputs an 8-bit KV cache would hold."""
    modules = dict(layer.named_modules())

    def after(name: str, change: Callable[[Tensor], Tensor]) -> None:
        if module := modules.get(f"self_attn.{name}"):
            module.register_forward_hook(lambda _module, _inputs, output: change(output))

    if latent_norm := modules.get("self_attn.kv_a_layernorm"):
        rank = len(latent_norm.weight)
        after("kv_a_layernorm", partial(_rounded, block=TILE))
        after("kv_a_proj_with_mqa", partial(_with_shared_key_in_bf16, rank))
    elif "self_attn.k_proj" in modules and "self_attn.conv1d" not in modules:
        keys = "k_norm" if "self_attn.k_norm" in modules else "k_proj"
        after(keys, partial(_under_scale, scale=_cache_scale(stored, "k")))
        after("v_proj", partial(_under_scale, scale=_cache_scale(stored, "v")))
    if key_norm := modules.get("self_attn.indexer.k_norm"):
        for name in ("indexer.k_norm", "indexer.wq_b"):
            after(name, partial(_rotated_and_rounded, len(key_norm.weight)))


def _under_scale(x: Tensor, scale: Tensor | float) -> Tensor:
    values = (x.float() / scale).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)
    return (values.float() * scale).to(x.dtype)


def _rounded(x: Tensor, block: int) -> Tensor:
    """Through e4m3, with a scale for each `block` columns of a row."""
    blocks = F.pad(x.float(), (0, -x.shape[-1] % block)).unflatten(-1, (-1, block))
    scales = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-20) / E4M3_MAX
    return _under_scale(blocks, scales).flatten(-2)[..., : x.shape[-1]].to(x.dtype)


def _with_shared_key_in_bf16(rank: int, x: Tensor) -> Tensor:
    return torch.cat([x[..., :rank], x[..., rank:].bfloat16().to(x.dtype)], -1)


def _rotated_and_rounded(dim: int, x: Tensor) -> Tensor:
    if not rotates(dim, "arbitrary_fp32"):
        return _rounded(x, dim)
    matrix = F.normalize(hadamard(dim, torch.float32, x.device))  # its own inverse
    heads = x.float().unflatten(-1, (-1, dim))
    return (_rounded(heads @ matrix, dim) @ matrix).flatten(-2).to(x.dtype)


def _cache_scale(stored: Mapping[str, Stored], kind: str) -> float:
    pattern = re.compile(rf"\.({kind}_scale|{kind}_proj\.output_scale|kv_scale)$")
    return next((float(widened(x)) for name, x in stored.items() if pattern.search(name)), 1.0)
