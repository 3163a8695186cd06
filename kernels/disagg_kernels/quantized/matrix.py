"""A weight matrix in 8 or 4 bits, and the scales that give it its values."""

from typing import NamedTuple

import torch
from torch import Tensor

from disagg_kernels.packing import E4M3, E4M3_FNUZ, SHRINK

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Quantized(NamedTuple):
    """A quantized weight matrix, or a stack of experts' matrices.

    [rows, columns], or [experts, rows, columns]. A weight is its value times its block's scale.

    fp8: e4m3 values and fp32 scales. MXFP4: uint8 values that hold two e2m1 each, the even column
    in the low half, and uint8 scales that stand for 2^(byte - 127).
    """

    values: Tensor
    scales: Tensor  # [..., blocks down, blocks across]; the last of each may be partial
    block: tuple[int, int]  # its rows, and its columns: a power of two, or all of them

    @property
    def four_bit(self) -> bool:
        return self.values.dtype not in SHRINK

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, stored = self.values.shape
        return *leading, stored * 2 if self.four_bit else stored

    def expert(self, number: int) -> "Quantized":
        return Quantized(self.values[number], self.scales[number], self.block)

    def held_in(self, e4m3: torch.dtype) -> "Quantized":
        """The same weights, exactly, for a device that has this e4m3."""
        if (self.values.dtype, e4m3) != (E4M3, E4M3_FNUZ):
            return self
        # Only minus zero and NaN have other codes. A NaN in one format is a number in the other.
        codes = self.values.view(torch.uint8)
        codes = codes.masked_fill(codes == 0x80, 0).masked_fill_(codes & 0x7F == 0x7F, 0x80)
        return Quantized(codes.view(e4m3), self.scales * SHRINK[e4m3], self.block)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        if self.four_bit:
            table = torch.tensor([*_E2M1, *(-x for x in _E2M1)], device=self.values.device)
            codes = torch.stack([self.values & 15, self.values >> 4], -1).flatten(-2)
            values, scales = table[codes.int()], from_exponents(self.scales)
        else:
            values, scales = self.values.float(), self.scales
        for axis, length in zip((-2, -1), self.block, strict=True):
            if scales.shape[axis] > 1:
                scales = scales.repeat_interleave(length, axis).narrow(axis, 0, values.shape[axis])
        return values.mul_(scales).to(dtype)


def from_exponents(scales: Tensor) -> Tensor:
    """The fp32 of e8m0 bytes."""
    return scales.view(torch.float8_e8m0fnu).float()
