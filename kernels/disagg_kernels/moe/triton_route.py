"""MoE routing in Triton: grouped top-k, one program a token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.moe import Routing
from disagg_kernels.triton_common import ordered
from disagg_kernels.triton_pdl import pdl_wait, with_pdl


@with_pdl
@triton.jit
def _route(
    logits_ptr, bias_ptr, experts_ptr, weights_ptr, scale,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, KEPT: tl.constexpr, ACTIVE: tl.constexpr,
    NORMALISE: tl.constexpr, SOFTMAX: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))
    members = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    ids = groups[:, None] * SIZE + members
    real = (groups[:, None] < GROUPS) & (members < SIZE)
    bias = tl.load(bias_ptr + ids, real, other=0.0)
    pdl_wait()
    logits_ptr += token * GROUPS * SIZE
    logits = tl.load(logits_ptr + ids, real, other=float("-inf"))
    if SOFTMAX:
        peak = tl.max(logits)
        mass = tl.sum(tl.exp(logits - peak))
        standing = tl.exp(logits - peak) / mass + bias
    else:
        standing = tl.sigmoid(logits) + bias
    # A NaN must still choose experts that exist; it lives on in the weights.
    standing = tl.where(real, tl.where(standing == standing, standing, 0.0), float("-inf"))
    if KEPT < GROUPS:
        best, place = tl.max(standing, 1, return_indices=True)
        totals = best + tl.max(tl.where(members == place[:, None], float("-inf"), standing), 1)
        mine, other = totals[:, None], totals[None, :]
        beaten_by = (other > mine) | ((other == mine) & (groups[None, :] < groups[:, None]))
        kept = tl.sum(beaten_by.to(tl.int32), 1) < KEPT
        standing = tl.where(kept[:, None], standing, float("-inf"))

    choices = tl.arange(0, triton.next_power_of_2(ACTIVE))
    experts = tl.zeros(choices.shape, tl.int32)
    # A warp finds the largest of its integers in one instruction.
    ranks = ordered(standing.to(tl.int32, bitcast=True))
    for choice in range(ACTIVE):
        expert = tl.min(tl.where(ranks == tl.max(ranks), ids, GROUPS * SIZE - 1))
        experts = tl.where(choices == choice, expert, experts)
        ranks = tl.where(real & (ids == expert), -(1 << 31), ranks)
    chosen = tl.load(logits_ptr + experts, choices < ACTIVE, other=float("-inf"))
    weights = tl.exp(chosen - peak) / mass if SOFTMAX else tl.sigmoid(chosen)
    if NORMALISE:
        weights /= tl.sum(weights) + 1e-20
    tl.store(experts_ptr + token * ACTIVE + choices, experts, choices < ACTIVE)
    tl.store(weights_ptr + token * ACTIVE + choices, weights * scale, choices < ACTIVE)


def moe_route(logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty(len(logits), routing.active)
    experts = torch.empty_like(weights, dtype=torch.int32)
    _route[(len(logits),)](
        logits, bias, experts, weights, routing.scale, routing.groups, len(bias) // routing.groups,
        routing.kept_groups, routing.active, routing.normalise, routing.softmax, num_warps=1,
    )  # fmt: skip
    return experts, weights
