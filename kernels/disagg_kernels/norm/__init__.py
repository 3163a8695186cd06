"""Root-mean-square norms."""

from torch import Tensor

from disagg_kernels.operation import (
    Form,
    operation,
    require_dense,
    require_packed_heads,
    require_shape,
)
from disagg_kernels.rounding import Activations, hinted


@operation(triton="triton")
def rms_norm(
    form: Form,
    x: Tensor,
    weight: Tensor,
    eps: float,
    addend: Tensor | None = None,
    rounding: int | None = None,
) -> Activations:
    """RMSNorm of x [T, d] or [T, H, d]. An `addend` is first added to x, in place. The weight is
    in x's dtype, or in fp32."""
    if x.dim() == 3:
        require_packed_heads("x", x, *x.shape)
    require_shape("x", x, *x.shape)
    require_dense("weight", weight, x.shape[-1])
    if addend is not None:
        require_dense("addend", addend, *x.shape)
    return hinted(form, rounding if x.dim() == 2 else None, len(x))(x, weight, eps, addend)


@operation(triton="triton")
def gated_norm(
    form: Form,
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float,
    rounding: int | None = None,
    silu: bool = False,
) -> Activations:
    """RMSNorm(x) * sigmoid(gate), or * SiLU(gate), for each head of x [T, H, d], in place unless
    it is rounded. weight is [d]."""
    require_dense("x", x, *x.shape)
    require_packed_heads("gate", gate, *x.shape)
    require_dense("weight", weight, x.shape[-1])
    return hinted(form, rounding, len(x))(x, gate, weight, eps, silu)
