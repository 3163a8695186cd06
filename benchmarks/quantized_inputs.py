"""Random quantized matrices on the GPU."""

import torch
from torch import Tensor

from benchmarks.inputs import CUDA, randn
from disagg_kernels.packing import E4M3
from disagg_kernels.quantized.matrix import Quantized

FOUR_BIT = "mxfp4", "nvfp4", "int4"


def random_matrix(kind: str, *shape: int) -> Quantized:
    """`kind` is block, channel or one of FOUR_BIT. A product with it has a variance near 1."""
    *leading, rows, columns = shape
    high, wide = dict(block=(128, 128), channel=(1, columns), nvfp4=(1, 16)).get(kind, (1, 32))
    scales = torch.rand(*leading, -(-rows // high), -(-columns // wide), device=CUDA) + 0.5
    if kind not in FOUR_BIT:
        values = torch.empty(shape, dtype=E4M3, device=CUDA)
        for part in values.view(-1, columns).split(1 << 14):
            part.copy_(randn(*part.shape).mul_(64).clamp_(-448, 448))
        return Quantized(values, scales / 64 / columns**0.5, (high, wide))
    codes = torch.randint(256, (*leading, rows, columns // 2), dtype=torch.uint8, device=CUDA)
    size = columns**-0.5 / 4
    if kind == "nvfp4":
        return Quantized(codes, scales.to(E4M3), (high, wide), scales[..., 0] * size)
    scales *= size
    held = (scales.log2() + 127.5).byte() if kind == "mxfp4" else scales.bfloat16()
    return Quantized(codes, held, (high, wide))


def in_bf16(experts: Quantized) -> Tensor:
    numbers = range(len(experts.values))
    return torch.stack([experts.expert(n).dequantized(torch.bfloat16) for n in numbers])
