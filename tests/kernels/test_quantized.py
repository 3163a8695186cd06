"""Products with quantized weights, against fp64 products with the numbers that they stand for."""

import pytest
import torch
import torch.nn.functional as F

from disagg_kernels.moe import SoftLimits
from disagg_kernels.moe.reference import swiglu
from disagg_kernels.quantized import quantised_experts, quantised_linear, tilings
from disagg_kernels.quantized import triton as triton_form
from disagg_kernels.quantized.matrix import Quantized
from tests.support.quantized import BLOCKS, E4M3, GROUPS, random_matrix, rounded
from tests.support.tensors import assert_near

FORMATS = [
    pytest.param(x, marks=[pytest.mark.slow] * (x in ("thin", "int4-128")))
    for x in (*BLOCKS, *GROUPS)
]


def rounds(kernels, table, matrix, tokens, dtype):
    return kernels.uses("triton") and tilings.choose(table, matrix, tokens, dtype).rounds


def bound(kernels, operation, matrix):
    return kernels.bind(operation, four_bit=matrix.four_bit)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("tokens", "rows", "columns"),
    [(1, 70, 1184), (40, 136, 256), (70, 130, 160), (1100, 260, 1056)],
)
def test_linear(kernels, randn, dtype, device, kind, tokens, rows, columns):
    """Partial blocks on both edges, split sums, and every tiling's way of scaling."""
    if device.type == "cpu" and tokens > 100:
        pytest.skip("slow in the interpreter; the GPU runs it")
    matrix, weight = random_matrix(kind, device, rows, columns)
    x, bias = randn(tokens, columns + 32)[:, 16:-16], randn(rows) if rows < 135 else None
    x[-1] *= tokens == 1
    out = bound(kernels, quantised_linear, matrix)(x, matrix, bias)
    rounding = rounds(kernels, tilings.LINEAR, matrix, tokens, dtype)
    x = rounded(x, matrix.block[1]) if rounding else x.double()
    # The fp8 tensor cores sum in fewer bits than fp16 has.
    precision = torch.bfloat16 if rounding and out.is_cuda else dtype
    assert_near(out, x @ weight.T + (0 if bias is None else bias), precision)


@pytest.mark.parametrize("kind", GROUPS)
def test_many_tokens_dequantize_a_four_bit_matrix(device, kind, monkeypatch):
    monkeypatch.setattr(triton_form, "DEQUANTIZED_FROM", 3)
    matrix, weight = random_matrix(kind, device, 21, 384)
    x, bias = (
        torch.randn(3, 384, device=device).bfloat16(),
        torch.randn(21, device=device).bfloat16(),
    )
    out = triton_form.quantised_linear(x, matrix, bias)
    assert_near(out, x.double() @ weight.T + bias, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rows", "blocks", "mxfp4"])
def test_every_tiling_in_the_tables(device, kind):
    """The first, of 16 tokens, also gets more tiles of tokens than make up a band."""
    matrix, weight = random_matrix(kind, device, 260, 288)
    span = tilings.scale_span(matrix)
    listed = [*tilings.LINEAR[span].values(), *tilings.EXPERTS[span].values()]
    for tiling in listed:
        x = torch.randn(150 if tiling is listed[0] else 9, 288, device=device).bfloat16()
        out = triton_form.quantised_linear(x, matrix, None, tiling)
        x = rounded(x, matrix.block[1]) if tiling.rounds else x.double()
        assert_near(out, x @ weight.T, torch.bfloat16)


@pytest.mark.parametrize(
    "kind", ["rows", "blocks", "mxfp4", pytest.param("nvfp4", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("tokens", "limit"),
    [(2, None), pytest.param(20, 0.8, marks=pytest.mark.slow), (75, SoftLimits(0.7, 1.5))],
)
def test_experts(kernels, randn, dtype, device, kind, tokens, limit):
    if dtype == torch.float32 and tokens > 20 and device.type == "cpu":
        tokens = 20  # fp32 has one tiling, and the interpreter pays for each of its small tiles
    hidden, width = (160, 96) if device.type == "cpu" else (1184, 288)
    gate_up, gate_up_weight = random_matrix(kind, device, 3, 2 * width, hidden)
    down, down_weight = random_matrix(kind, device, 3, hidden, width)
    x, weights, addend = randn(tokens, hidden), randn(tokens, 2).float(), randn(tokens, hidden) / 9
    experts = torch.tensor([9.0, 1, 2], device=device).expand(tokens, -1).multinomial(2)
    run = bound(kernels, quantised_experts, down)
    out = run(x, experts.int(), weights, gate_up, down, limit, addend)

    gates = torch.einsum("tcnk,tk->tcn", gate_up_weight[experts], x.double())
    outputs = torch.einsum("tcnk,tck->tcn", down_weight[experts], swiglu(gates, limit).double())
    expected = (outputs * weights[..., None]).sum(1) + addend
    if not rounds(kernels, tilings.EXPERTS, down, tokens * 2 / 3, dtype):
        return assert_near(out, expected, dtype)
    # Rounding to e4m3 costs 2.7%, and the gate, the up and their product each bear it once.
    assert (out - expected).norm() < 0.06 * expected.norm()
    if device.type == "cpu":  # a GPU's sums differ enough to tip some of the second rounding
        gates = torch.einsum("tcnk,tk->tcn", gate_up_weight[experts], rounded(x, gate_up.block[1]))
        activations = rounded(swiglu(gates.to(dtype).float(), limit), down.block[1])
        outputs = torch.einsum("tcnk,tck->tcn", down_weight[experts], activations)
        assert_near(out, (outputs * weights[..., None]).sum(1) + addend, torch.bfloat16)


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_token_that_is_not_finite_stays_so_and_spoils_no_other(kernels, device, tokens, poison):
    matrix, _ = random_matrix("rows", device, 32, 64)
    x = torch.randn(tokens, 64, device=device).bfloat16()
    x[1, 5] = poison
    finite = bound(kernels, quantised_linear, matrix)(x, matrix).isfinite()
    assert not finite[1].any() and finite[0].all() and finite[2:].all()


def test_every_e4m3_value_is_read_exactly(kernels, device):
    values = torch.arange(256, device=device).byte()
    values = values.masked_fill(values % 128 == 127, 0).view(E4M3).view(16, 16)
    matrix = Quantized(values, torch.ones(16, 1, device=device), (1, 16))
    identity = F.one_hot(torch.arange(16, device=device)).bfloat16()
    out = bound(kernels, quantised_linear, matrix)(identity, matrix)
    assert torch.equal(out.T, values.bfloat16())


def test_scales_that_do_not_fit_are_refused(kernels, device):
    matrix, _ = random_matrix("blocks", device, 130, 256)
    run, x = bound(kernels, quantised_linear, matrix), torch.ones(1, 256, device=device)
    with pytest.raises(ValueError, match=r"scales of matrix has shape \(1, 2\), expected \(2, 2\)"):
        run(x, matrix._replace(scales=matrix.scales[:1]))
    with pytest.raises(ValueError, match="must be a power of two wide"):
        run(x, matrix._replace(block=(128, 192)))
