"""The gated norm on KDA's output."""

from torch import Tensor

from disagg_kernels.operation import Form, operation, require_dense, require_packed_heads


@operation(triton="triton")
def gated_norm(form: Form, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm(x) * sigmoid(gate) for each head of x [T, H, d], in place; weight is [d]."""
    require_dense("x", x, *x.shape)
    require_packed_heads("gate", gate, *x.shape)
    require_dense("weight", weight, x.shape[-1])
    return form(x, gate, weight, eps)
