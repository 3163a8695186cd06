"""A layer's traits are the shapes and formats with which it will call an operation."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from disagg_kernels.quantized.matrix import Quantized

Traits = Mapping[str, Any]


def summary(traits: Traits) -> str:
    """One line, which is the same for layers that call the same kernels."""
    shown = {k: v for k, v in traits.items() if k != "four_bit" and v is not None}
    return " ".join(f"{name}={_brief(value)}" for name, value in shown.items())


def _brief(value: Any) -> str:
    if isinstance(value, Quantized):
        shape, (high, wide) = "x".join(map(str, value.shape)), value.block
        return f"{shape}:{value.encoding}/{high}x{wide}"
    if isinstance(value, Tensor):
        return "x".join(map(str, value.shape))
    if isinstance(value, tuple):
        return ",".join(map(_brief, value))
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else str(value)
