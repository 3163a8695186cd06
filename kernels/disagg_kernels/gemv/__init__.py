"""GEMVs: products of so few tokens that they take as long as reading their weights.

A matrix is a 16-bit tensor, or fp8. Inputs stay in 16 bits, and a token's result does not depend
on the other tokens. Layers use these where a backend is offered, and their GEMMs otherwise.
"""

import torch
from torch import Tensor

from disagg_kernels.moe import Limit, check_mixture
from disagg_kernels.operation import Form, operation, require, require_dense, require_shape
from disagg_kernels.quantized.matrix import Quantized

Matrix = Tensor | Quantized


def most_tokens(matrix: Matrix) -> int:
    """Every 16 rows read all the inputs, which should be no larger than those rows."""
    return 8 if isinstance(matrix, Quantized) else 16


def most_routed_tokens(experts: int, active: int) -> int:
    """An expert is read once for each token that chose it, so few should choose the same. A
    block has a warp for each of a token's experts."""
    return min(16, experts // active) if active <= 16 else 0


@operation(hopper="hopper")
def gemv(
    form: Form, x: Tensor, matrix: Matrix, bias: Tensor | None = None, fp32: bool = False
) -> Tensor:
    """x [T, columns] times the transpose of matrix [rows, columns], plus the bias. Or, for each
    of H heads, x [T, H, columns] and a 16-bit matrix [H, rows, columns]."""
    *heads, rows, columns = matrix.shape
    require_shape("x", x, len(x), *heads, columns)
    require(len(x) <= most_tokens(matrix), "too many tokens for a GEMV")
    if bias is not None:
        require_dense("bias", bias, rows)
    return form(x, matrix, bias, fp32)


@operation(hopper="hopper")
def gemv_mlp(form: Form, x: Tensor, gate_up: Matrix, down: Matrix, limit: Limit) -> Tensor:
    """A gated MLP without biases: gate_up is [2 * width, hidden], and down is [hidden, width]."""
    hidden, width = down.shape
    require_shape("x", x, len(x), hidden)
    require(gate_up.shape == (2 * width, hidden), "gate_up does not fit down")
    require(len(x) <= most_tokens(down), "too many tokens for a GEMV")
    return form(x, gate_up, down, limit)


@operation(hopper="hopper")
def gemv_experts(
    form: Form,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    limit: Limit,
    shared: tuple[Matrix, Matrix] | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    """As moe_experts, plus a `shared` expert's MLP, whose matrices are `alike` the others'."""
    count, hidden, width = down.shape
    check_mixture(x, experts, weights, addend, hidden)
    require(gate_up.shape == (count, 2 * width, hidden), "gate_up does not fit down")
    require(experts.dtype == torch.int32, "experts must be int32")
    require(not shared or all(map(alike, (gate_up, down), shared)), "the shared expert differs")
    return form(x, experts, weights, gate_up, down, limit, shared, addend)


def alike(stack: Matrix, matrix: Matrix) -> bool:
    """Whether the matrix has the shape and format of the stack's."""
    if isinstance(stack, Quantized) and isinstance(matrix, Quantized):
        same = (stack.encoding, stack.block) == (matrix.encoding, matrix.block)
    else:
        same = isinstance(stack, Tensor) and isinstance(matrix, Tensor)
    return same and stack.shape[1:] == matrix.shape
