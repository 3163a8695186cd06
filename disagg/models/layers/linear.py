"""A projection: plain, quantized, or several of those side by side."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg_kernels.rounding import Activations, plain


class Projection(Protocol):
    rounding: int | None  # the columns that share a scale, if it takes inputs rounded to fp8

    def __call__(self, x: Activations) -> Tensor: ...


class Gemv(NamedTuple):
    """A product's kernel for small batches, with its weights."""

    run: Callable[..., Tensor]
    most_tokens: int


class Bound:
    """A kernel operation with its weights."""

    def __init__(
        self, run: Callable[..., Tensor], rounding: int | None = None, gemv: Gemv | None = None
    ) -> None:
        self._run, self.rounding, self._gemv = run, rounding, gemv

    def __call__(self, x: Activations, *others: Tensor, **named: Tensor | None) -> Tensor:
        if self._gemv and len(x) <= self._gemv.most_tokens:
            return self._gemv.run(plain(x), *others, **named)
        return self._run(x if self.rounding else plain(x), *others, **named)


class Linear:
    rounding: int | None = None

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, gemv: Gemv | None = None
    ) -> None:
        # A CPU decodes as fast as it reads weights. FBGEMM holds them in fp16 and computes in fp32.
        self._packed = _packs_without_loss(weight)
        self._weight = (
            torch.ops.quantized.linear_prepack_fp16(weight, bias) if self._packed else weight
        )
        self._bias, self._gemv = bias, gemv

    def __call__(self, x: Activations) -> Tensor:
        x = plain(x)
        if self._gemv and len(x) <= self._gemv.most_tokens:
            return self._gemv.run(x)
        if self._packed:
            return torch.ops.quantized.linear_dynamic_fp16(x, self._weight)
        return F.linear(x, self._weight, self._bias)

    def to_float32(self, x: Tensor) -> Tensor:
        """The product without rounding it to 16 bits, where the device can do that."""
        if self._gemv and len(x) <= self._gemv.most_tokens:
            return self._gemv.run(x, fp32=True)
        if x.is_cuda and x.dtype != torch.float32 and self._bias is None:
            return torch.mm(x, self._weight.T, out_dtype=torch.float32)
        return self(x).float()


class SideBySide:
    """Projections of one input whose weights, held in different formats, cannot be merged."""

    def __init__(self, projections: Sequence[Projection]) -> None:
        self._projections = projections
        self.rounding = next(filter(None, (each.rounding for each in projections)), None)

    def __call__(self, x: Activations) -> Tensor:
        return torch.cat([project(x) for project in self._projections], 1)


def _packs_without_loss(weight: Tensor) -> bool:
    """True of weights stored in 16 bits: fp16 then costs less than one rounding to fp32."""
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and torch.backends.quantized.engine in ("x86", "fbgemm")
        and hasattr(torch.ops.quantized, "linear_dynamic_fp16")
        and bool((weight - weight.half()).norm() <= weight.norm() * 2**-24)
    )
