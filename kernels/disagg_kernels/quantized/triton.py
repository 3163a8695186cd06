"""Launches the products of triton_product.py."""

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg_kernels.moe import Limit
from disagg_kernels.moe.triton_experts import combine, sort_pairs, swiglu
from disagg_kernels.quantized.matrix import Quantized
from disagg_kernels.quantized.tilings import Tiling, choose, tables_for
from disagg_kernels.quantized.triton_product import dequantize, expert_product, linear_product
from disagg_kernels.targets import Target
from disagg_kernels.triton_common import cdiv
from disagg_kernels.triton_rounding import rounded

LEAST_SPLIT_COLUMNS = 512
# From so many tokens, a dense 4-bit matrix is quicker to dequantize once than in every tile.
DEQUANTIZED_FROM = 512


def obstacle(target: Target, four_bit: bool) -> str | None:
    return None if four_bit else target.fp8_obstacle


def quantised_linear(
    x: Tensor, matrix: Quantized, bias: Tensor | None, tiling: Tiling | None = None
) -> Tensor:
    tokens, (rows, columns) = x.shape[0], matrix.shape
    if matrix.four_bit and tokens >= DEQUANTIZED_FROM and x.itemsize == 2 and not tiling:
        weight = x.new_empty(rows, columns)
        dequantize[(cdiv(columns, 256), cdiv(rows, 16))](
            *_pointers(matrix), weight, rows, columns, matrix.block[1], 16, 256
        )
        return F.linear(x, weight, bias)
    tiling = tiling or choose(tables_for(x.device)[0], matrix, tokens, x.dtype)
    row_tiles = -(-rows // tiling.rows)
    wanted = max(1, min(tiling.programs // row_tiles, columns // LEAST_SPLIT_COLUMNS))
    span = -(-columns // (wanted * tiling.columns)) * tiling.columns
    splits = -(-columns // span)
    out = x.new_empty(tokens * splits, rows, dtype=torch.float32 if splits > 1 else x.dtype)
    source, scales = _rounded(x, matrix) if tiling.rounds else (x, None)
    linear_product[(-(-tokens // tiling.tokens) * row_tiles, splits)](
        source, scales, *_pointers(matrix), bias, out, source.stride(0), tokens, span,
        rows, columns, *matrix.block, *tiling.constants,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return combine(out, splits, None, x.dtype) if splits > 1 else out


def quantised_mlp(x: Tensor, gate_up: Quantized, down: Quantized, limit: Limit) -> Tensor:
    return quantised_linear(swiglu(quantised_linear(x, gate_up, None), limit), down, None)


def quantised_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Quantized,
    down: Quantized,
    limit: Limit,
    addend: Tensor | None,
) -> Tensor:
    count, pairs, active = len(down.values), experts.numel(), experts.shape[1]
    order, bounds = sort_pairs(experts, count)

    def product(
        source: tuple[Tensor, Tensor | None], matrix: Quantized, cut: Tiling, scale: Tensor | None
    ) -> Tensor:
        _, rows, columns = matrix.shape
        out, tiles = x.new_empty(pairs, rows), min(pairs, pairs // cut.tokens + count)
        expert_product[(tiles * cdiv(rows, cut.rows),)](
            *source, *_pointers(matrix), out, order, bounds, scale, count, active,
            rows, columns, *matrix.block, *cut.constants,
            num_warps=cut.warps, num_stages=cut.stages,
        )  # fmt: skip
        return out

    _, table = tables_for(x.device)
    first, second = (choose(table, m, pairs / count, x.dtype) for m in (gate_up, down))
    source = _rounded(x, gate_up) if first.rounds else (x, None)
    gates = product(source, gate_up, first, None)
    if second.rounds:
        source = _rounded(gates, down, gated=True, limit=limit)
    else:
        source = swiglu(gates, limit), None
    del gates  # as large as the outputs, which can then take its memory
    return combine(product(source, down, second, weights), active, addend, x.dtype, experts)


def _rounded(
    x: Tensor, matrix: Quantized, gated: bool = False, limit: Limit = None
) -> tuple[Tensor, Tensor | None]:
    out = rounded(x, matrix.block[1], matrix.values.dtype, gated=gated, limit=limit, by_block=False)
    return out.values, out.scales


def _pointers(matrix: Quantized) -> tuple[Tensor, Tensor, Tensor | None]:
    """NVFP4's scales go as bytes, since not every GPU converts e4m3."""
    scales = matrix.scales.view(torch.uint8) if matrix.encoding == "nvfp4" else matrix.scales
    return matrix.values, scales, matrix.row_scales
