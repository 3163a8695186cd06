"""Self-check probes of the GEMVs, at each number of tokens that has a kernel of its own."""

import torch
from torch import Tensor

from disagg_kernels.checks.draw import FEW, Draw
from disagg_kernels.checks.mlp import with_data
from disagg_kernels.gemv import Matrix, most_tokens
from disagg_kernels.moe import Limit
from disagg_kernels.operation import Form


def gemv(run: Form, draw: Draw, matrices: tuple[Matrix], biased: bool = False) -> list[Tensor]:
    matrix = with_data(draw, matrices[0], [...])
    *heads, rows, columns = matrix.shape
    x = draw.columns(min(draw.tokens, most_tokens(matrix)), *heads, columns)
    return [run(x, matrix, draw.normal(rows) / 4 if biased else None, draw.tokens > FEW)]


def gemv_mlp(run: Form, draw: Draw, matrices: tuple[Matrix, Matrix], limit: Limit) -> list[Tensor]:
    gate_up, down = (with_data(draw, matrix, [...]) for matrix in matrices)
    x = draw.normal(min(draw.tokens, most_tokens(down)), down.shape[0])
    return [run(x, gate_up, down, limit)]


def gemv_experts(
    run: Form, draw: Draw, matrices: tuple[Matrix, ...], active: int, limit: Limit
) -> list[Tensor]:
    """Any matrices after the first two are the shared expert's."""
    count, hidden, _ = matrices[1].shape
    used = [n * (count - 1) // max(active - 1, 1) for n in range(active)]  # from first to last
    gate_up, down = (with_data(draw, matrix, used) for matrix in matrices[:2])
    shared = tuple(with_data(draw, matrix, [...]) for matrix in matrices[2:])
    experts = torch.tensor([used, used[::-1]], dtype=torch.int32, device=draw.device)
    x, shares = draw.normal(2, hidden), draw.uniform(0.2, 1, 2, active)
    addend = draw.normal(2, hidden) if draw.tokens > FEW else None
    return [run(x, experts, shares, gate_up, down, limit, shared or None, addend)]
