"""Quantized GEMMs at the shapes of make_checkpoint.py's models.

Errors are against the dequantized weights. Where inputs are rounded to e4m3, the peer gets the same
rounded inputs, and its error is given too.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.inputs import CUDA, randn
from benchmarks.moe_cases import ACTIVE, SHAPES
from benchmarks.peers import Peers
from benchmarks.quantized_inputs import FOUR_BIT, in_bf16, random_matrix
from benchmarks.timing import (
    MOST_ERROR,
    Case,
    Peer,
    Row,
    checked_error,
    floor_us,
    timed,
)
from disagg_kernels.backends import Kernels
from disagg_kernels.gemv import gemv_experts, most_routed_tokens
from disagg_kernels.moe import moe_experts
from disagg_kernels.moe.triton_experts import mix_rows
from disagg_kernels.packing import E4M3
from disagg_kernels.quantized import (
    hopper_fp8,
    quantised_experts,
    quantised_linear,
    reference,
    rounding,
)
from disagg_kernels.quantized.matrix import Quantized
from disagg_kernels.rounding import Activations, Rounded
from disagg_kernels.triton_rounding import rounded

BF16, TOKENS = torch.bfloat16, (256, 2048, 8192)
# Rows and columns: GLM-5's attention, and the output of Kimi-Linear's shared expert.
LINEARS = dict(qkv_a=(2624, 6144), q_b=(16384, 2048), o=(6144, 16384), shared=(2304, 1024))
CHANNEL_LINEARS = dict(gate_up=(28672, 4096), down=(4096, 14336))  # Llama-3.1-8B's
EXPERTS = dict(kimi=(256, 2304, 1024), dsa=(256, 6144, 2048), rank=(288, 4096, 256))
# Rounding an input to e4m3 costs 2.7%. In an expert, the gate, the up and their product bear it.
ROUNDED_LINEAR_ERROR, ROUNDED_EXPERTS_ERROR = 0.035, 0.06
HUMMING_FORMATS = dict(
    mxfp4=dict(dtype="float4e2m1", group_size=32, scale_dtype="float8e8m0"),
    nvfp4=dict(dtype="float4e2m1", group_size=16, scale_dtype="float8e4m3"),
    int4=dict(dtype="int4", group_size=32),
)
CHECKED_TOKENS = 16  # of the experts' cases, since the reference dequantizes each expert anew


def cases(ours: Kernels, peers: Peers | None) -> Iterator[tuple[str, Case]]:
    for name in LINEARS:
        for tokens in TOKENS:
            yield "block_fp8_linear", partial(_linear, peers, "block", name, tokens)
    for name in CHANNEL_LINEARS:
        for tokens in TOKENS:
            yield "channel_fp8_linear", partial(_linear, peers, "channel", name, tokens)
    for name in EXPERTS:
        for tokens in TOKENS:
            yield "block_fp8_experts", partial(_fp8_experts, ours, peers, name, tokens)
    for kind in FOUR_BIT:
        for tokens in (1, 8, 64, 128):
            yield "four_bit_experts_decode", partial(_four_bit_experts, ours, kind, tokens)
        yield "four_bit_experts_prefill", partial(_four_bit_experts, ours, kind, 8192)
        for tokens in (1, 64, 8192) if peers else ():
            yield "four_bit_experts_humming", partial(_beside_humming, ours, peers, kind, tokens)
    for kind in ("block", *FOUR_BIT):
        for tokens in (1, 64) if kind == "block" else (1, 64, 8192):
            yield "quantised_linear", partial(_beside_bf16, ours, kind, tokens)


@lru_cache(2)
def _stacks(kind: str, count: int, hidden: int, width: int) -> tuple[Quantized, Quantized]:
    return random_matrix(kind, count, 2 * width, hidden), random_matrix(kind, count, hidden, width)


def _floor(matrix: Quantized, read: float, uses: int) -> float:
    """`read` is the share of the matrix that is needed, and `uses` counts rows of input."""
    operations = 2 * uses * matrix.shape[-2] * matrix.shape[-1]
    moved = read * sum(tensor.nbytes for tensor in matrix.tensors)
    return floor_us(moved, operations if matrix.four_bit else operations / 2)


def _linear(peers: Peers | None, kind: str, name: str, tokens: int) -> Row:
    """The Hopper kernel alone: neither side's time includes the rounding."""
    matrix = random_matrix(kind, *(LINEARS | CHANNEL_LINEARS)[name])
    x = randn(tokens, matrix.shape[1])
    source = rounded(x, matrix.block[1], E4M3)
    expected = F.linear(x, matrix.dequantized(BF16))
    call, peer = partial(hopper_fp8.product, source, matrix), None

    def error(run: Callable[[], Tensor]) -> float:
        return checked_error((run(), expected), most=ROUNDED_LINEAR_ERROR)

    if kind == "channel":
        operands = source.values, matrix.values.T, source.scales, matrix.scales.T
        scaled = partial(torch._scaled_mm, *operands, out_dtype=BF16, use_fast_accum=True)
        peer = Peer("torch", scaled, error(scaled))
    elif peers:
        out = torch.empty_like(expected)
        gemm = partial(peers.deep_gemm().fp8_gemm_nt, _pair(source), matrix[:2], out)
        peer = Peer("DeepGEMM", gemm, error(lambda: (gemm(), out)[1]))
    floor = _floor(matrix, 1, tokens)
    return timed(f"{kind}_fp8_linear", f"{name}-{tokens}", call, floor, error(call), peer)


def _pair(x: Rounded) -> tuple[Tensor, Tensor]:
    return x.values, x.scales


def _beside_bf16(ours: Kernels, kind: str, tokens: int) -> Row:
    matrix, x = random_matrix(kind, *LINEARS["o"]), randn(tokens, LINEARS["o"][1])
    run = ours.bind(quantised_linear, dtype=BF16, weights=(matrix,), four_bit=matrix.four_bit)
    call, plain = partial(run, x, matrix), partial(F.linear, x, matrix.dequantized(BF16))
    error, floor = checked_error((call(), plain())), _floor(matrix, 1, tokens)
    peer = Peer("cuBLAS in bf16", plain)
    return timed("quantised_linear", f"{kind}-{tokens}", call, floor, error, peer)


def _routed(tokens: int, count: int, hidden: int) -> tuple[Tensor, Tensor, Tensor]:
    weights, experts = torch.rand(tokens, count, device=CUDA).topk(ACTIVE)
    return randn(tokens, hidden), experts.int(), weights


def _bound(
    ours: Kernels, routed: tuple[Tensor, ...], stacks: tuple[Quantized, ...]
) -> Callable[[], Tensor]:
    traits = dict(dtype=BF16, weights=stacks, four_bit=stacks[0].four_bit)
    backend = ours.choose(quantised_experts, **traits).backend
    gate_up, down = (quantised_experts.arranged(backend, stack) for stack in stacks)
    x, experts, weights = routed
    given: Activations = x
    if block := rounding(backend, gate_up):  # as the norm before a MoE leaves it
        given = replace(rounded(x, block, E4M3), plain=x)
    return partial(quantised_experts.on(backend), given, experts, weights, gate_up, down, None)


def _experts_error(out: Tensor, routed: tuple[Tensor, ...], stacks: tuple[Quantized, ...]) -> float:
    x, experts, weights = (tensor[:CHECKED_TOKENS] for tensor in routed)
    expected = reference.quantised_experts(x, experts, weights, stacks[0], stacks[1], None, None)
    most = MOST_ERROR if stacks[0].four_bit else ROUNDED_EXPERTS_ERROR
    return checked_error((out[:CHECKED_TOKENS], expected), most=most)


def _experts_row(
    op: str,
    case: str,
    ours: Kernels,
    routed: tuple[Tensor, ...],
    stacks: tuple[Quantized, ...],
    peer: Peer | None,
) -> Row:
    call, experts = _bound(ours, routed, stacks), routed[1]
    error, read = _experts_error(call(), routed, stacks), len(experts.unique()) / stacks[0].shape[0]
    floor = sum(_floor(stack, read, experts.numel()) for stack in stacks)
    return timed(op, case, call, floor, error, peer)


def _fp8_experts(ours: Kernels, peers: Peers | None, name: str, tokens: int) -> Row:
    """Ours is the whole operation, from rounded inputs."""
    routed, stacks = _routed(tokens, *EXPERTS[name][:2]), _stacks("block", *EXPERTS[name])
    peer = _deep_gemm_experts(peers, routed, stacks) if peers else None
    return _experts_row("block_fp8_experts", f"{name}-{tokens}", ours, routed, stacks, peer)


def _deep_gemm_experts(
    peers: Peers, routed: tuple[Tensor, ...], stacks: tuple[Quantized, ...]
) -> Peer:
    """Its two products alone, without the sort, the gather, the activation and its rounding, and
    the weighted sum that go around them."""
    (x, experts, weights), (count, hidden, _) = routed, stacks[1].shape
    # Each expert's rows start on a multiple of 128, and padding belongs to expert -1.
    chosen, order = experts.flatten().sort()
    padding = -chosen.bincount(minlength=count) % 128
    rows = torch.arange(len(chosen), device=CUDA) + (padding.cumsum(0) - padding)[chosen]
    owners = chosen.new_full((len(chosen) + int(padding.sum()),), -1).index_put_((rows,), chosen)
    out, products = x.new_zeros(len(owners), hidden).index_put_((rows,), x[order // ACTIVE]), []
    for stack, gated in zip(stacks, (False, True), strict=True):
        source = _pair(rounded(out, 128, E4M3, gated=gated))
        out = x.new_zeros(len(owners), stack.shape[1])
        product = peers.deep_gemm().m_grouped_fp8_gemm_nt_contiguous
        products.append(partial(product, source, stack[:2], out, owners))
        products[-1]()
    mixed = mix_rows(out, rows[order.argsort()].view(experts.shape).int(), weights, None)
    error = _experts_error(mixed, routed, stacks)
    return Peer("DeepGEMM", lambda: [product() for product in products], error)


def _four_bit_experts(ours: Kernels, kind: str, tokens: int) -> Row:
    """Against our own experts as a layer runs them: in block fp8, or for a chunk in bf16."""
    shape, decoding = SHAPES["glm"], tokens <= 128
    routed, stacks = _routed(tokens, *shape[:2]), _stacks(kind, *shape)
    if tokens <= most_routed_tokens(shape[0], ACTIVE):
        fp8 = _stacks("block", *shape)
        gemv = ours.bind(gemv_experts, dtype=BF16, matrices=fp8)
        peer = Peer("our block fp8", partial(gemv, *routed, *fp8, None))
    elif decoding:
        peer = Peer("our block fp8", _bound(ours, routed, _stacks("block", *shape)))
    else:
        plain = partial(
            ours.bind(moe_experts), *routed, in_bf16(stacks[0]), in_bf16(stacks[1]), None
        )
        peer = Peer("our bf16", plain)
    op = "four_bit_experts_" + ("decode" if decoding else "prefill")
    return _experts_row(op, f"{kind}-{tokens}", ours, routed, stacks, peer)


def _beside_humming(ours: Kernels, peers: Any, kind: str, tokens: int) -> Row:
    """Humming's two products alone, on sorted rows. It quantizes the weights again by itself."""
    routed, stacks = _routed(tokens, *SHAPES["glm"][:2]), _stacks(kind, *SHAPES["glm"])
    bounds = F.pad(routed[1].flatten().bincount(minlength=SHAPES["glm"][0]).cumsum(0), (1, 0))
    options = dict(expert_layout=bounds, compute_config=dict(gemm_type="grouped_contiguous"))
    products = [
        partial(layer, randn(tokens * ACTIVE, layer.shape_k), **options)
        for layer in _humming_layers(peers, kind)
    ]
    peer = Peer("Humming", lambda: [product() for product in products])
    return _experts_row("four_bit_experts_humming", f"{kind}-{tokens}", ours, routed, stacks, peer)


@lru_cache(1)
def _humming_layers(peers: Peers, kind: str) -> list[Any]:
    layers = []
    for stack in _stacks(kind, *SHAPES["glm"]):
        (count, rows, columns), config = stack.shape, dict(HUMMING_FORMATS[kind])
        layer = peers.humming().HummingLayer(rows, columns, config, num_experts=count).cuda()
        layer.load_from_unquantized(in_bf16(stack))
        layer.transform()
        layers.append(layer)
    return layers
