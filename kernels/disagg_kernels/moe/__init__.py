"""SwiGLU, MoE routing and the routed experts."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from disagg_kernels.operation import Form, operation, require, require_dense


class Routing(NamedTuple):
    active: int  # experts a token
    groups: int
    kept_groups: int
    normalise: bool
    scale: float
    softmax: bool = False  # over all experts, in place of a sigmoid of each


class SoftLimits(NamedTuple):
    """SiTU: soft(gate) * sigmoid(gate) * soft(up), where soft(x) = limit * tanh(x / limit)."""

    gate: float
    up: float | None


class Clamps(NamedTuple):
    """SwiGLU with a limit of its own for each half."""

    gate: float
    up: float

    @classmethod
    def after_silu(cls, limit: float) -> "Clamps":
        """For min(SiLU(gate), limit). Wherever SiLU is positive it rises, so that is SiLU of the
        gate clamped to where SiLU reaches the limit."""
        gate = limit
        for _ in range(100):  # a contraction, towards gate * sigmoid(gate) = limit
            gate = limit * (1 + math.exp(-gate))
        return cls(gate, limit)


Limit = float | Clamps | SoftLimits | None


@operation(triton="triton_experts")
def swiglu(form: Form, gate_up: Tensor, limit: Limit) -> Tensor:
    """SiLU(min(gate, limit)) * clamp(up, -limit, limit), or SiTU, for gate_up [T, 2 * width]."""
    require_dense("gate_up", gate_up, len(gate_up), gate_up.shape[1] // 2 * 2)
    return form(gate_up, limit)


@operation(triton="triton_route")
def moe_route(form: Form, logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Experts (int32) and mixing weights (fp32), each [T, active], from logits [T, E].

    Experts compete on their score + bias, within the groups whose best two sum highest.
    The weights leave the bias out.
    """
    experts = len(bias)
    require_dense("logits", logits, len(logits), experts)
    require(logits.dtype == bias.dtype == torch.float32, "logits and bias must be float32")
    require(experts % routing.groups == 0, "groups must divide the experts")
    candidates = experts // routing.groups * routing.kept_groups
    require(routing.active <= candidates <= experts, "the kept groups hold too few experts")
    return form(logits, bias, routing)


@operation(aiter="aiter", triton="triton_experts")
def moe_experts(
    form: Form,
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    limit: Limit,
    addend: Tensor | None = None,
) -> Tensor:
    """The mixture of the chosen experts' MLPs, plus `addend`. gate_up is [E, 2 * width, hidden],
    and down is [E, hidden, width]. Expert -1 is one that another rank holds: it adds nothing."""
    count, hidden, width = down.shape
    check_mixture(x, experts, weights, addend, hidden)
    require_dense("gate_up", gate_up, count, 2 * width, hidden)
    require_dense("down", down, count, hidden, width)
    return form(x, experts, weights, gate_up, down, limit, addend)


def check_mixture(
    x: Tensor, experts: Tensor, weights: Tensor, addend: Tensor | None, hidden: int
) -> None:
    require_dense("x", x, len(x), hidden)
    require_dense("experts", experts, len(x), experts.shape[1])
    require_dense("weights", weights, *experts.shape)
    if addend is not None:
        require_dense("addend", addend, *x.shape)
