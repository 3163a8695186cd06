"""Products with quantized weights at glm-slice's shapes, against the same weights in bf16."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.inputs import CUDA, randn
from benchmarks.moe_cases import ACTIVE, SHAPES
from benchmarks.peers import Peers
from benchmarks.timing import MOST_ERROR, Case, Row, checked_error, floor_us, microseconds
from disagg_kernels.backends import Kernels
from disagg_kernels.moe import moe_experts
from disagg_kernels.packing import E4M3
from disagg_kernels.quantized import quantised_experts, quantised_linear, tilings
from disagg_kernels.quantized.matrix import Quantized

FORMATS, TOKENS = ("channel", "block", "mxfp4"), (1, 64, 128, 8192)
LINEARS = {"in": (24896, 4096), "out": (4096, 8192)}  # a KDA layer's rows and columns
# Rounding an input to e4m3 costs 2.7%. In an expert, the gate, the up and their product bear it.
ROUNDED_LINEAR_ERROR, ROUNDED_EXPERTS_ERROR = 0.035, 0.06


def cases(ours: Kernels, peers: Peers | None) -> Iterator[tuple[str, Case]]:
    for kind in FORMATS:
        for tokens in TOKENS:
            yield "quantised_experts", partial(_experts, ours, kind, tokens)
    for kind in FORMATS[:2]:
        for name in LINEARS:
            for tokens in TOKENS:
                yield "quantised_linear", partial(_linear, ours, kind, name, tokens)


def _random_matrix(kind: str, *shape: int) -> Quantized:
    *leading, rows, columns = shape
    if kind == "mxfp4":
        draw = partial(torch.randint, dtype=torch.uint8, device=CUDA)
        scales = draw(118, 121, (*leading, rows, columns // 32))
        return Quantized(draw(0, 256, (*leading, rows, columns // 2)), scales, (1, 32))
    high, wide = (128, 128) if kind == "block" else (1, columns)
    values = torch.randn(shape, dtype=torch.bfloat16, device=CUDA).mul_(64).clamp_(-448, 448)
    scales = torch.rand(*leading, -(-rows // high), -(-columns // wide), device=CUDA) + 0.5
    return Quantized(values.to(E4M3), scales / 64 / columns**0.5, (high, wide))


def _in_bf16(experts: Quantized) -> torch.Tensor:
    numbers = range(len(experts.values))
    return torch.stack([experts.expert(n).dequantized(torch.bfloat16) for n in numbers])


def _floor(matrix: Quantized, read: float, uses: int, tiling: tilings.Tiling) -> float:
    """`read` is the share of the matrix that is needed, and `uses` counts rows of input."""
    operations = 2 * uses * matrix.shape[-2] * matrix.shape[-1]
    moved = read * (matrix.values.nbytes + matrix.scales.nbytes)
    return floor_us(moved, operations / 2 if tiling.rounds else operations)


def _experts(ours: Kernels, kind: str, tokens: int) -> Row:
    count, hidden, width = SHAPES["glm"]
    weights, experts = torch.rand(tokens, count, device=CUDA).topk(ACTIVE)
    matrices = (
        _random_matrix(kind, count, 2 * width, hidden),
        _random_matrix(kind, count, hidden, width),
    )
    routed = randn(tokens, hidden), experts.int(), weights
    run = ours.bind(quantised_experts, four_bit=kind == "mxfp4")
    call = partial(run, *routed, matrices[0], matrices[1], None)
    plain = partial(
        ours.bind(moe_experts), *routed, _in_bf16(matrices[0]), _in_bf16(matrices[1]), None
    )
    tiling = tilings.choose(tilings.EXPERTS, matrices[0], experts.numel() / count, torch.bfloat16)
    most = ROUNDED_EXPERTS_ERROR if tiling.rounds else MOST_ERROR
    error = checked_error((call(), plain()), most=most)
    floor = sum(_floor(m, len(experts.unique()) / count, experts.numel(), tiling) for m in matrices)
    times = microseconds(call), "bf16", microseconds(plain)
    return Row("quantised_experts", f"{kind}-{tokens}", *times, floor, error)


def _linear(ours: Kernels, kind: str, name: str, tokens: int) -> Row:
    matrix = _random_matrix(kind, *LINEARS[name])
    x = randn(tokens, matrix.shape[1])
    call = partial(ours.bind(quantised_linear, four_bit=False), x, matrix)
    plain = partial(F.linear, x, matrix.dequantized(torch.bfloat16))
    tiling = tilings.choose(tilings.LINEAR, matrix, tokens, torch.bfloat16)
    most = ROUNDED_LINEAR_ERROR if tiling.rounds else MOST_ERROR
    error, floor = checked_error((call(), plain()), most=most), _floor(matrix, 1, tokens, tiling)
    times = microseconds(call), "cuBLAS in bf16", microseconds(plain)
    return Row("quantised_linear", f"{kind}-{name}-{tokens}", *times, floor, error)
