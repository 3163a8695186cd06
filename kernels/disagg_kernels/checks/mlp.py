"""Self-check probes of MLPs, MoE and quantized GEMMs.

They use a layer's own weights, which takes no memory.
Weights that are only outlined, on the meta device, are drawn.
"""

from typing import Any

import torch
from torch import Tensor

from disagg_kernels.checks.draw import Draw
from disagg_kernels.moe import Clamps, Limit, Routing
from disagg_kernels.operation import Form
from disagg_kernels.quantized.matrix import Quantized
from disagg_kernels.targets import e4m3_of

USED_EXPERTS = 16  # the reference takes them one at a time


def swiglu(run: Form, draw: Draw, width: int, limit: Limit) -> list[Tensor]:
    hard = limit.up if isinstance(limit, Clamps) else limit
    reach = hard if isinstance(hard, float) else 2  # so that some values meet the limit
    return [run(draw.normal(draw.tokens, 2 * width) * reach, limit)]


def moe_route(run: Form, draw: Draw, experts: int, routing: Routing) -> list[Tensor]:
    """Probe with scores so far apart that rounding cannot swap two experts or groups."""
    places = draw.uniform(0, 1, draw.tokens, experts).argsort(1)
    groups = torch.arange(experts, device=draw.device) // (experts // routing.groups)
    standing = 0.25 + (places + groups / (2 * routing.groups)) / (2 * experts)
    bias = draw.uniform(-0.2, 0.2, experts)
    bias *= not routing.softmax  # it would drown scores that sum to 1
    chosen, weights = run((standing - bias).logit(), bias, routing)
    chosen, order = chosen.sort(1)
    return [chosen, weights.gather(1, order)]


def moe_experts(
    run: Form, draw: Draw, weights: tuple[Any, Any], active: int, limit: Limit
) -> list[Tensor]:
    count, hidden, _ = weights[1].shape
    used = min(count, max(USED_EXPERTS, active))
    spread = [n * (count - 1) // max(used - 1, 1) for n in range(used)]  # from first to last
    picks = draw.uniform(0, 1, draw.tokens, used).argsort(1)[:, :active]
    experts = torch.tensor(spread, dtype=torch.int32, device=draw.device)[picks].contiguous()
    x, shares = draw.normal(draw.tokens, hidden), draw.uniform(0.2, 1, draw.tokens, active)
    gate_up, down = (draw.arrange(with_data(draw, matrix, spread)) for matrix in weights)
    addends = None, draw.normal(draw.tokens, hidden)  # which alone could hide a small mixture
    return [run(x, experts, shares, gate_up, down, limit, addend) for addend in addends]


quantised_experts = moe_experts


def quantised_linear(
    run: Form, draw: Draw, weights: tuple[Quantized], biased: bool
) -> list[Tensor]:
    matrix = with_data(draw, weights[0], [...])
    rows, columns = matrix.shape
    return [
        run(draw.normal(draw.tokens, columns), matrix, draw.normal(rows) / 4 if biased else None)
    ]


def quantised_mlp(
    run: Form, draw: Draw, weights: tuple[Quantized, Quantized], limit: Limit
) -> list[Tensor]:
    gate_up, down = (with_data(draw, matrix, [...]) for matrix in weights)
    return [run(draw.normal(draw.tokens, down.shape[0]), gate_up, down, limit)]


def with_data(draw: Draw, matrix: Any, used: list[Any]) -> Any:
    """The matrix with data. A meta matrix gets random values at these indices only."""
    held = matrix.values if isinstance(matrix, Quantized) else matrix
    if not held.is_meta:
        return matrix
    dtype = e4m3_of(draw.device) if held.is_floating_point() and held.itemsize == 1 else held.dtype
    values, size = torch.empty_like(held, dtype=dtype, device=draw.device), matrix.shape[-1] ** -0.5
    for at in used:
        shape = values[at].shape
        if dtype == torch.uint8:
            values[at] = draw.integers(0, 255, *shape)
        else:
            values[at] = (draw.fp32(*shape) * (32 if held.itemsize == 1 else size)).to(dtype)
    if not isinstance(matrix, Quantized):
        return values
    scales = draw.uniform(0.5, 1.5, *matrix.scales.shape) * size
    if matrix.encoding == "mxfp4":
        return Quantized(values, (scales.log2() + 126).to(torch.uint8), matrix.block)
    if matrix.encoding == "nvfp4":
        row_scales = draw.uniform(0.5, 1.5, *matrix.shape[:-1]) * size / 3
        return Quantized(values, (scales / size).to(matrix.scales.dtype), matrix.block, row_scales)
    typical = 4 if matrix.four_bit else 32
    return Quantized(values, (scales / typical).to(matrix.scales.dtype), matrix.block)
