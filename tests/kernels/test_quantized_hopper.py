"""The Hopper GEMMs: on an H100, and without one, on emulated instructions."""

import pytest
import torch

from disagg_kernels import triton_rounding
from disagg_kernels.backends import BackendError
from disagg_kernels.moe import SoftLimits, hopper_sort
from disagg_kernels.moe.reference import swiglu
from disagg_kernels.quantized import (
    hopper_four_bit,
    hopper_four_bit_gemv,
    hopper_fp8,
    hopper_widening,
    quantised_experts,
    quantised_linear,
    quantised_mlp,
)
from disagg_kernels.quantized.hopper import FEW_PAIRS_PER_EXPERT
from disagg_kernels.rounding import by_head
from tests.support.hopper import hopper_kernels
from tests.support.quantized import E4M3, random_matrix, rounded
from tests.support.tensors import assert_near

pytestmark = pytest.mark.slow
BF16 = torch.bfloat16


@pytest.fixture
def dtype():
    return BF16


@pytest.fixture
def kernels(device, monkeypatch):
    if device.type == "cpu":  # few blocks, so that each has several tiles
        monkeypatch.setattr(hopper_fp8, "multiprocessors", lambda device: 2)
        monkeypatch.setattr(hopper_widening, "multiprocessors", lambda device: 5)
        monkeypatch.setattr(hopper_four_bit, "multiprocessors", lambda device: 1)
    names = "quantised_linear", "quantised_mlp", "quantised_experts"
    return hopper_kernels(device, monkeypatch, *names)


def assert_near_twice_rounded(out, expected):
    """Last bits of the sums tip a few activations to the next e4m3, which is 6% to 12% away."""
    assert (out - expected).norm() < 0.015 * expected.norm()


@pytest.mark.parametrize("kind", ["rows", "blocks"])
def test_every_dense_tiling_gives_the_same_bits(kernels, randn, device, kind):
    """Partial tiles on both edges; on a GPU also several bands, and many laps of the pipeline."""
    tokens, rows, columns = (150, 264, 384) if device.type == "cpu" else (4500, 2632, 1152)
    matrix, weight = random_matrix(kind, device, rows, columns)
    x, bias = randn(tokens, columns + 32)[:, 16:-16], randn(rows)
    x[1, 5] = torch.nan
    source = triton_rounding.rounded(x, matrix.block[1], E4M3)
    tilings = hopper_fp8.DENSE_TILINGS[:: 4 if (device.type, kind) == ("cpu", "rows") else 1]
    first, *others = (hopper_fp8.product(source, matrix, bias, tiling=t) for t in tilings)
    assert first[1].isnan().all()
    assert all(torch.equal(out.view(torch.int16), first.view(torch.int16)) for out in others)
    assert_near(first[2:], rounded(x[2:], matrix.block[1]) @ weight.T + bias, BF16)


def test_a_matrix_of_channels_takes_inputs_rounded_by_head(kernels, randn, device, monkeypatch):
    monkeypatch.setattr(hopper_fp8, "DENSE_TILINGS", (hopper_fp8.LARGE,))
    (matrix, weight), x = random_matrix("rows", device, 256, 384), randn(70, 384)
    source = triton_rounding.rounded(x, by_head(matrix.block[1]), E4M3)
    out = kernels.bind(quantised_linear, dtype=BF16, weights=(matrix,))(source, matrix)
    assert_near(out, rounded(x, 128) @ weight.T, BF16)


@pytest.mark.parametrize("kind", ["rows", "blocks"])
@pytest.mark.parametrize("columns", [256, 1408], ids=["whole", "split"])
def test_few_tokens_stay_in_16_bits_whatever_their_batch(kernels, randn, device, kind, columns):
    rows, columns = (264, columns) if device.type == "cpu" else (2632, columns * 3)
    matrix, weight = random_matrix(kind, device, rows, columns)
    x, bias = randn(64, columns + 32)[:, 16:-16], randn(rows)
    x[1, 5] = torch.nan
    linear = kernels.bind(quantised_linear, dtype=BF16, weights=(matrix,))
    out = linear(x, matrix, bias)
    assert out[1].isnan().all()
    assert_near(out[2:], x[2:].double() @ weight.double().T + bias, BF16)
    assert torch.equal(linear(x[30:47], matrix, bias), out[30:47])


@pytest.mark.parametrize(("kind", "limit"), [("blocks", 0.8), ("rows", None)])
def test_mlp(kernels, randn, device, kind, limit, monkeypatch):
    tokens, hidden, width = (70, 128, 256) if device.type == "cpu" else (2101, 1152, 1280)
    if device.type == "cpu":  # each would be compiled
        monkeypatch.setattr(hopper_fp8, "DENSE_TILINGS", (hopper_fp8.LARGE,))
    gate_up, gate_up_weight = random_matrix(kind, device, 2 * width, hidden)
    down, down_weight = random_matrix(kind, device, hidden, width)
    x = randn(tokens, hidden)
    out = kernels.bind(quantised_mlp, dtype=BF16, weights=(gate_up, down))(x, gate_up, down, limit)
    activations = swiglu(rounded(x, gate_up.block[1]) @ gate_up_weight.T, limit)
    assert_near_twice_rounded(out, rounded(activations, 128) @ down_weight.T)


@pytest.mark.parametrize(
    ("kind", "tokens", "limit"),
    [
        ("blocks", 150, None),
        ("rows", 70, SoftLimits(0.7, 1.5)),
        ("blocks", 19, 0.8),
        ("rows", 38, None),
        ("mxfp4", 330, SoftLimits(0.7, None)),
        ("nvfp4", 18, 0.8),
        ("int4-128", 2, None),
    ],
)
def test_experts(kernels, randn, device, kind, tokens, limit):
    check_experts(kernels, randn, device, kind, tokens, limit)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")])
@pytest.mark.parametrize("kind", ["blocks", "rows", "mxfp4", "nvfp4", "int4"])
@pytest.mark.parametrize("tokens", [20, 40, 45, 2500])
def test_experts_of_several_tiles_and_bands(kernels, randn, device, kind, tokens):
    check_experts(kernels, randn, device, kind, tokens, 0.8)


def check_experts(kernels, randn, device, kind, tokens, limit):
    """One expert has nearly every token, one has none, and the others few."""
    hidden, width = (256, 128) if device.type == "cpu" else (1280, 384)
    gate_up, gate_up_weight = random_matrix(kind, device, 5, 2 * width, hidden)
    down, down_weight = random_matrix(kind, device, 5, hidden, width)
    x, weights, addend = randn(tokens, hidden), randn(tokens, 2).float(), randn(tokens, hidden) / 9
    experts = torch.tensor([99.0, 1, 0, 2, 4], device=device).expand(tokens, -1).multinomial(2)
    run = kernels.bind(quantised_experts, dtype=BF16, weights=(gate_up, down))
    arranged = [quantised_experts.arranged("hopper", matrix) for matrix in (gate_up, down)]
    out = run(x, experts.int(), weights, *arranged, limit, addend)

    in_16_bits = down.four_bit or 2 * tokens <= 5 * FEW_PAIRS_PER_EXPERT

    def given(x, block_columns):
        return x.double() if in_16_bits else rounded(x, block_columns)

    activations = swiglu(given(x, gate_up.block[1]) @ gate_up_weight.mT, limit)
    outputs = (given(activations, 128) @ down_weight.mT)[experts, torch.arange(tokens)[:, None]]
    expected = (outputs * weights[..., None]).sum(1) + addend
    assert_near(out, expected, BF16) if in_16_bits else assert_near_twice_rounded(out, expected)
    if device.type == "cuda":  # above a GEMV's batch, a token does not depend on the others
        few = 2 if in_16_bits else 41
        alone = run(x[:few], experts[:few].int(), weights[:few], *arranged, limit, addend[:few])
        assert torch.equal(alone, out[:few])


@pytest.mark.parametrize(
    ("kind", "limit"), [("mxfp4", SoftLimits(0.7, 1.5)), ("nvfp4", 0.8), ("int4-128", None)]
)
def test_4_bit_gemv(kernels, randn, device, kind, limit, monkeypatch):
    """The rings go round more than once, and some warps have a step fewer than others."""
    tokens, active, hidden, width = (2, 2, 768, 384) if device.type == "cpu" else (2, 3, 2304, 640)
    count = 2 * tokens * active
    if device.type == "cpu":
        monkeypatch.setattr(hopper_four_bit_gemv, "STAGES", 2)
        monkeypatch.setattr(hopper_four_bit_gemv, "GATED_WARPS", 1)
    monkeypatch.delattr(hopper_four_bit, "product")
    gate_up, gate_up_weight = random_matrix(kind, device, count, 2 * width, hidden)
    down, down_weight = random_matrix(kind, device, count, hidden, width)
    x, addend = randn(tokens, hidden), randn(tokens, hidden) / 9
    weights, experts = torch.rand(tokens, count, device=device).topk(active)
    experts[1, 0], weights[1, 0] = -1, torch.nan  # another rank's
    run = kernels.bind(quantised_experts, dtype=BF16, weights=(gate_up, down))
    arranged = [quantised_experts.arranged("hopper", matrix) for matrix in (gate_up, down)]
    out = run(x, experts.int(), weights, *arranged, limit, addend)

    outputs = swiglu(x.double() @ gate_up_weight.mT, limit) @ down_weight.mT
    chosen = outputs[experts, torch.arange(tokens)[:, None]]
    assert_near(out, (chosen * weights.nan_to_num()[..., None]).sum(1) + addend, BF16)
    alone = run(x[1:2], experts[1:2].int(), weights[1:2], *arranged, limit, addend[1:2])
    assert torch.equal(alone, out[1:2])


def test_the_sort_gives_every_pair_a_row_in_a_tile_of_its_expert(kernels, device):
    """Several blocks, an expert of several bands, and pairs whose expert is not here."""
    experts = (torch.rand(700, 3, device=device) ** 6 * 42).int()
    experts[::50, 1] = -1
    places, sources, bands, counters = hopper_sort.sort_pairs(experts, 40, tile_rows=16)
    here, owners = (experts >= 0) & (experts < 40), torch.full_like(sources, -1)
    for tile, (expert, first_tile, first, rows) in enumerate(bands[: counters[0]].tolist()):
        top = first + 16 * (tile - first_tile)
        assert top % 16 == 0 and top < first + rows and (owners[top : top + 16] == -1).all()
        owners[top : min(top + 16, first + rows)] = expert
    assert (places[~here] == -1).all() and not counters[1:].any()
    assert len(places[here].unique()) == here.sum() == (owners >= 0).sum()
    assert torch.equal(owners[places[here]], experts[here])
    assert torch.equal(sources[places[here]].long(), here.nonzero()[:, 0])


@pytest.mark.parametrize(("kind", "columns"), [("blocks", 192), ("narrow", 128), ("int4", 128)])
def test_what_it_cannot_serve_is_named(kernels, device, kind, columns):
    matrix, _ = random_matrix(kind, device, 256, columns)
    with pytest.raises(BackendError, match=r"hopper cannot serve quantised_linear .* 128"):
        kernels.bind(quantised_linear, dtype=BF16, weights=(matrix,))
