import torch
import torch.nn.functional as F
from torch import Tensor

from disagg_kernels.moe import Routing


def swiglu(gate_up: Tensor, limit: float | None) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp_max(limit), up.clamp(-limit, limit)
    return F.silu(gate).mul_(up)


def moe_route(logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid()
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
    limit: float | None,
    addend: Tensor | None,
) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in experts.unique().tolist():
        tokens, choices = torch.where(experts == expert)
        result = F.linear(swiglu(F.linear(x[tokens], gate_up[expert]), limit), down[expert])
        out.index_add_(0, tokens, result * weights[tokens, choices, None])
    return (out if addend is None else out.add_(addend)).to(x.dtype)
