"""Quantized GEMMs, dense and grouped, whose weights stay in 8 or 4 bits.

Each stands for the product with the dequantized weights. For many 16-bit tokens and fp8 weights,
a backend may first round the inputs to e4m3, with a scale for each token and block of columns.
One for which `rounding` gives a number also takes inputs that are so rounded already.
"""

import torch
from torch import Tensor

from disagg_kernels.moe import Limit, check_mixture
from disagg_kernels.operation import Form, operation, require_dense, require_shape
from disagg_kernels.packing import E4M3, E4M3_FNUZ
from disagg_kernels.quantized.matrix import Quantized
from disagg_kernels.rounding import Activations

# The dtypes of the scales, by that of the values.
_SCALES = {
    E4M3: (torch.float32,),
    E4M3_FNUZ: (torch.float32,),
    torch.uint8: (torch.uint8, E4M3, torch.bfloat16, torch.float16, torch.float32),
}


@operation(hopper="hopper", triton="triton")
def quantised_linear(
    form: Form, x: Activations, matrix: Quantized, bias: Tensor | None = None
) -> Tensor:
    """x [T, columns] times the transpose of matrix [rows, columns], plus the bias."""
    rows, columns = matrix.shape
    require_shape("x", _tensor(x), len(x), columns)
    _check("matrix", matrix, rows, columns)
    if bias is not None:
        require_dense("bias", bias, rows)
    return form(x, matrix, bias)


@operation(hopper="hopper", triton="triton")
def quantised_mlp(
    form: Form, x: Activations, gate_up: Quantized, down: Quantized, limit: Limit
) -> Tensor:
    """A gated MLP without biases: gate_up is [2 * width, hidden], and down is [hidden, width]."""
    hidden, width = down.shape
    require_shape("x", _tensor(x), len(x), hidden)
    _check("gate_up", gate_up, 2 * width, hidden)
    _check("down", down, hidden, width)
    return form(x, gate_up, down, limit)


@operation(hopper="hopper", aiter="aiter", triton="triton")
def quantised_experts(
    form: Form,
    x: Activations,
    experts: Tensor,
    weights: Tensor,
    gate_up: Quantized,
    down: Quantized,
    limit: Limit,
    addend: Tensor | None = None,
) -> Tensor:
    """As moe_experts: gate_up is [E, 2 * width, hidden], and down is [E, hidden, width]."""
    count, hidden, width = down.shape
    check_mixture(_tensor(x), experts, weights, addend, hidden)
    _check("gate_up", gate_up, count, 2 * width, hidden)
    _check("down", down, count, hidden, width)
    return form(x, experts, weights, gate_up, down, limit, addend)


def rounding(backend: str, matrix: Quantized) -> int | None:
    """The columns that share a scale in the rounded inputs that this backend takes, if any."""
    return matrix.block[1] if backend == "hopper" and not matrix.four_bit else None


def _tensor(x: Activations) -> Tensor:
    return x if isinstance(x, Tensor) else x.values


def _check(name: str, matrix: Quantized, *shape: int) -> None:
    values, scales, (block_rows, block_columns), row_scales = matrix
    *leading, rows, columns = shape
    if scales.dtype not in _SCALES.get(values.dtype, ()):
        raise ValueError(f"{name} is not fp8, MXFP4, NVFP4 or int4")
    if (row_scales is not None) != (matrix.encoding == "nvfp4"):
        raise ValueError(f"{name} must have row scales if it is NVFP4, and only then")
    if row_scales is not None:
        require_dense(f"the row scales of {name}", row_scales, *leading, rows)
    require_dense(name, values, *leading, rows, columns // 2 if matrix.four_bit else columns)
    grid = -(-rows // block_rows), -(-columns // block_columns)
    require_dense(f"the scales of {name}", scales, *leading, *grid)
    if block_columns.bit_count() != 1 and (grid[1] != 1 or matrix.four_bit):
        raise ValueError(f"the blocks of {name} must be a power of two wide, or whole rows of fp8")
