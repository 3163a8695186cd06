"""Shards, merges and creates quantized matrices.

A cut or a seam inside a block makes the blocks smaller and repeats their scales, so no weight ever
changes.
"""

from collections.abc import Sequence
from math import gcd

import torch
from torch import Tensor

from disagg.common.errors import ConfigError
from disagg.distributed.tensor_parallel import Share
from disagg_kernels.packing import E4M3, SHRINK, quantized
from disagg_kernels.quantized.matrix import Quantized
from disagg_kernels.targets import e4m3_of


def share_of(matrix: Quantized, rows: Share, columns: Share, device: torch.device) -> Quantized:
    """One rank's shard of the matrix, copied to the device and into its e4m3."""
    each = 2 if matrix.four_bit else 1
    if columns.count % each:
        raise ConfigError(f"--tensor-parallel leaves {columns.count} 4-bit columns, an odd number")
    values = matrix.values[rows.slice, columns.start // each :][:, : columns.count // each]
    scales, block = matrix.scales, list(matrix.block)
    for axis, share in enumerate((rows, columns)):
        if share.count < share.whole:
            smaller = gcd(block[axis], share.count, share.start)
            scales, block[axis] = _regridded(scales, axis, block[axis], smaller, share), smaller
    row_scales = [] if matrix.row_scales is None else [matrix.row_scales[rows.slice]]
    values, scales, *row_scales = (
        x.to(device, memory_format=torch.contiguous_format, copy=True)
        for x in (values, scales, *row_scales)
    )
    return Quantized(values, scales, (block[0], block[1]), *row_scales).held_in(e4m3_of(device))


def holds_nan(matrix: Quantized) -> bool:
    """Whether an e4m3 value or scale is NaN, which a kernel that shifts bits takes for a number."""
    for tensor in matrix.tensors:
        if tensor.dtype in SHRINK and tensor.numel() and not tensor.is_meta:
            codes = tensor.view(torch.uint8)
            if (codes | 0x80).max() == 0xFF if tensor.dtype == E4M3 else (codes == 0x80).any():
                return True
    return False


def can_merge(a: Tensor | Quantized, b: Tensor | Quantized) -> bool:
    if isinstance(a, Quantized) and isinstance(b, Quantized):
        return (a.encoding, a.block[1]) == (b.encoding, b.block[1])
    return type(a) is type(b)


def merged(matrices: Sequence[Tensor | Quantized]) -> Tensor | Quantized:
    """Concatenates the rows of matrices for which `can_merge` holds."""
    if len(matrices) == 1:
        return matrices[0]
    pieces = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
    if not pieces:
        return torch.cat([matrix for matrix in matrices if isinstance(matrix, Tensor)])
    high = gcd(*(p.block[0] for p in pieces), *(len(p.values) for p in pieces[:-1]))
    scales = [_regridded(p.scales, 0, p.block[0], high, Share.of(len(p.values))) for p in pieces]
    row_scales = [p.row_scales for p in pieces if p.row_scales is not None]
    return Quantized(
        _concatenated([p.values for p in pieces]),
        _concatenated(scales),
        (high, pieces[0].block[1]),
        torch.cat(row_scales) if row_scales else None,
    )


def in_fp8(weight: Tensor) -> Quantized:
    """Quantizes to fp8 with a scale for each row, which a GEMM applies after its sum."""
    values, scales = quantized(weight.float(), "arbitrary_fp32")
    return Quantized(values.view(e4m3_of(weight.device)), scales[:, None], (1, weight.shape[1]))


def _regridded(scales: Tensor, axis: int, block: int, smaller: int, share: Share) -> Tensor:
    if smaller == block:
        return scales.narrow(axis, share.start // block, -(-share.count // block))
    firsts = torch.arange(share.start, share.start + share.count, smaller, device=scales.device)
    return scales.index_select(axis, firsts // block)


def _concatenated(tensors: Sequence[Tensor]) -> Tensor:
    """torch.cat, which does not take e4m3 on every device."""
    if tensors[0].itemsize > 1:
        return torch.cat(list(tensors))
    return torch.cat([x.view(torch.uint8) for x in tensors]).view(tensors[0].dtype)
