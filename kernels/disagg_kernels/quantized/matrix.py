"""A weight matrix in 8 or 4 bits, and the scales that give it its values."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from disagg_kernels.packing import E4M3, E4M3_FNUZ, SHRINK

Encoding = Literal["fp8", "mxfp4", "nvfp4", "int4"]

_FOUR_BIT: dict[torch.dtype, Encoding] = {torch.uint8: "mxfp4", E4M3: "nvfp4"}  # by the scales
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Quantized(NamedTuple):
    """A quantized weight matrix, or a stack of experts' matrices.

    [rows, columns], or [experts, rows, columns]. A weight is its value times its block's scale.

    fp8:   e4m3 values, and fp32 scales.
    mxfp4: e2m1 codes, and uint8 scales that stand for 2^(byte - 127).
    nvfp4: e2m1 codes and e4m3 scales. Each row is also multiplied by its row scale.
    int4:  codes that are the value + 8, and scales in bf16, fp16 or fp32.

    Codes are held two to a uint8, the even column in the low half.
    """

    values: Tensor
    scales: Tensor  # [..., blocks down, blocks across]; the last of each may be partial
    block: tuple[int, int]  # its rows, and its columns: a power of two, or all of them
    row_scales: Tensor | None = None  # [..., rows] fp32

    @property
    def four_bit(self) -> bool:
        return self.values.dtype not in SHRINK

    @property
    def encoding(self) -> Encoding:
        return _FOUR_BIT.get(self.scales.dtype, "int4") if self.four_bit else "fp8"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.values, self.scales, *([] if self.row_scales is None else [self.row_scales])

    def with_tensors(self, values: Tensor, scales: Tensor, *row_scales: Tensor) -> "Quantized":
        return Quantized(values, scales, self.block, *row_scales)

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, stored = self.values.shape
        return *leading, stored * 2 if self.four_bit else stored

    def expert(self, number: int) -> "Quantized":
        return self.with_tensors(*(tensor[number] for tensor in self.tensors))

    def held_in(self, e4m3: torch.dtype) -> "Quantized":
        """The same weights, exactly, for a device that has this e4m3."""
        if (self.values.dtype, e4m3) != (E4M3, E4M3_FNUZ):
            return self
        # Only minus zero and NaN have other codes. A NaN in one format is a number in the other.
        codes = self.values.view(torch.uint8)
        codes = codes.masked_fill(codes == 0x80, 0).masked_fill_(codes & 0x7F == 0x7F, 0x80)
        return Quantized(codes.view(e4m3), self.scales * SHRINK[e4m3], self.block)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        scales = from_exponents(self.scales) if self.encoding == "mxfp4" else self.scales.float()
        if self.four_bit:
            meanings = range(-8, 8) if self.encoding == "int4" else [*_E2M1, *(-x for x in _E2M1)]
            table = torch.tensor(meanings, dtype=torch.float32, device=self.values.device)
            values = table[torch.stack([self.values & 15, self.values >> 4], -1).flatten(-2).int()]
        else:
            values = self.values.float()
        if self.row_scales is not None:
            scales = scales * self.row_scales[..., None]
        for axis, length in zip((-2, -1), self.block, strict=True):
            if scales.shape[axis] > 1:
                scales = scales.repeat_interleave(length, axis).narrow(axis, 0, values.shape[axis])
        return values.mul_(scales).to(dtype)


def from_exponents(scales: Tensor) -> Tensor:
    """The fp32 of e8m0 bytes."""
    return scales.view(torch.float8_e8m0fnu).float()
