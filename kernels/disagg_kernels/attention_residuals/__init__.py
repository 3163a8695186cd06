"""Attention residuals: each token attends over its own earlier sums, not over other tokens."""

import torch
from torch import Tensor

from disagg_kernels.operation import Form, operation, require, require_dense
from disagg_kernels.rounding import Activations, hinted


@operation(triton="triton")
def depth_read(
    form: Form,
    x: Tensor,
    addend: Tensor | None,
    bank: Tensor,
    banked: int,
    query: Tensor,
    norm_weight: Tensor | None,
    eps: float,
    rounding: int | None = None,
) -> Activations:
    """A softmax mixture of x [T, hidden] and bank[:banked], then its RMSNorm if there is a weight.

    A candidate's logit is the fp32 `query` dotted with its norm; the mixture is of the candidates
    themselves. An `addend` is first added to x, in place.
    """
    tokens, hidden = x.shape
    require_dense("x", x, tokens, hidden)
    require_dense("bank", bank, len(bank), tokens, hidden)
    require(0 <= banked <= len(bank), "banked must count entries of the bank")
    require_dense("query", query, hidden)
    require(query.dtype == torch.float32, "query must be float32")
    if addend is not None:
        require_dense("addend", addend, tokens, hidden)
    if norm_weight is not None:
        require_dense("norm_weight", norm_weight, hidden)
    return hinted(form, rounding, tokens)(x, addend, bank, banked, query, norm_weight, eps)
