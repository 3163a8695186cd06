"""Reads a quantized matrix from a checkpoint. Its block comes from the config, never from a guess
at the shapes: 600 rows under 5 scales would pass for blocks of 120."""

from math import prod

import torch

from disagg.common.errors import ModelError
from disagg.models.checkpoint import FLOATS, Checkpoint
from disagg.models.quantization.formats import Format
from disagg.models.quantization.scheme import Scheme
from disagg_kernels.packing import E4M3
from disagg_kernels.quantized.matrix import Quantized, from_exponents

_EXPONENTS = torch.uint8, torch.float8_e8m0fnu
# Despite its name, the first is multiplied by too.
_SCALES = "weight_scale_inv", "weight_scale"


def read_quantized(
    checkpoint: Checkpoint, scheme: Scheme, module: str, rows: int, columns: int
) -> Quantized | None:
    """The whole matrix, with its values still in the file. None if it is not quantized."""
    if not scheme.targets:
        return None
    weight = f"{module}.weight" + "_packed" * checkpoint.has(f"{module}.weight_packed")
    dtype = checkpoint.dtype_of(weight)
    if dtype in FLOATS:
        return None
    scale = next(filter(checkpoint.has, (f"{module}.{name}" for name in _SCALES)), None)
    if scale is None:
        raise ModelError(f"tensor {weight} is {dtype}, but has no {' or '.join(_SCALES)}")
    packed = [declared for declared in scheme.targets if declared.four_bit]
    if packed and not dtype.is_floating_point:
        fitting = (f for f in packed if f.grid_of(rows, columns) == checkpoint.shape_of(scale))
        return _four_bit(checkpoint, next(fitting, packed[0]), weight, scale, rows, columns)

    values = checkpoint.read(weight, (rows, columns), [E4M3])
    found = _fp8_format(scheme, scale, checkpoint.shape_of(scale), rows, columns)
    scales = checkpoint.read(scale, found.grid_of(rows, columns), (*FLOATS, *_EXPONENTS))
    scales = from_exponents(scales) if scales.dtype in _EXPONENTS else scales.float()
    if found.rows is None:  # for each row, so that matrices can be merged
        return Quantized(values, scales.expand(rows, 1), (1, columns))
    return Quantized(values, scales, found.block_of(rows, columns))


def _four_bit(
    checkpoint: Checkpoint, found: Format, weight: str, scale: str, rows: int, columns: int
) -> Quantized:
    module = weight.rpartition(".")[0]
    grid, block = found.grid_of(rows, columns), found.block_of(rows, columns)
    if found.encoding == "int4":  # eight codes to a word, the first in its lowest bits
        words = checkpoint.read(weight, (rows, -(-columns // 8)), [torch.int32])
        if checkpoint.has(f"{module}.weight_shape"):
            checkpoint.read(f"{module}.weight_shape", (2,), [torch.int32, torch.int64])
        values = words.view(torch.uint8)[:, : columns // 2]
        return Quantized(values, checkpoint.read(scale, grid), block)
    values = checkpoint.read(weight, (rows, columns // 2), [torch.uint8, torch.int8]).view(
        torch.uint8
    )
    if found.encoding == "mxfp4":
        return Quantized(values, checkpoint.read(scale, grid, _EXPONENTS).view(torch.uint8), block)
    if checkpoint.has(divisor := f"{module}.weight_global_scale"):
        factor = 1 / checkpoint.read(divisor, (1,)).float()
    else:
        factor = checkpoint.read(f"{module}.weight_scale_2", (1,)).float()
    return Quantized(values, checkpoint.read(scale, grid, [E4M3]), block, factor.expand(rows))


def _fp8_format(
    scheme: Scheme, scale: str, shape: tuple[int, ...], rows: int, columns: int
) -> Format:
    formats = [declared for declared in scheme.targets if not declared.four_bit]
    for declared in formats:
        if prod(declared.grid_of(rows, columns)) == prod(shape):
            return declared
    expected = " or ".join(str(list(declared.grid_of(rows, columns))) for declared in formats)
    raise ModelError(
        f"tensor {scale} has shape {list(shape)}, but quantization_config calls for "
        f"{expected or 'no fp8 weights'}"
    )
