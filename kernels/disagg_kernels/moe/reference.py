"""SwiGLU and MoE in plain PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg_kernels.moe import Clamps, Limit, Routing, SoftLimits


def swiglu(gate_up: Tensor, limit: Limit) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    if isinstance(limit, SoftLimits):
        gate, up = gate.float(), up.float()
        soft_up = up if limit.up is None else limit.up * torch.tanh(up / limit.up)
        soft_gate = limit.gate * torch.tanh(gate / limit.gate)
        return (soft_gate * gate.sigmoid() * soft_up).to(gate_up.dtype)
    if limit is not None:
        most = limit if isinstance(limit, Clamps) else Clamps(limit, limit)
        gate, up = gate.clamp_max(most.gate), up.clamp(-most.up, most.up)
    return F.silu(gate).mul_(up)


def moe_route(logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    scores = logits.softmax(1) if routing.softmax else logits.sigmoid()
    standing = (scores + bias).unflatten(1, (routing.groups, -1))
    if routing.kept_groups < routing.groups:
        group_scores = standing.topk(2).values.sum(-1)
        losers = group_scores.topk(routing.groups - routing.kept_groups, largest=False).indices
        standing.scatter_(1, losers[..., None].expand(-1, -1, standing.shape[2]), -torch.inf)
    experts = standing.flatten(1).topk(routing.active).indices
    weights = scores.gather(1, experts)
    if routing.normalise:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return experts.int(), weights * routing.scale


def moe_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    limit: Limit,
    addend: Tensor | None,
) -> Tensor:
    def mlp(expert: int, rows: Tensor) -> Tensor:
        return F.linear(swiglu(F.linear(rows, gate_up[expert]), limit), down[expert])

    return mixture(x, experts, weights, mlp, addend)


def mixture(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    mlp: Callable[[int, Tensor], Tensor],
    addend: Tensor | None,
) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in experts[experts >= 0].unique().tolist():
        tokens, choices = torch.where(experts == expert)
        out.index_add_(0, tokens, mlp(expert, x[tokens]) * weights[tokens, choices, None])
    return (out if addend is None else out.add_(addend)).to(x.dtype)
