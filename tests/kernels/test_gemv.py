"""The GEMVs: on an H100, and without one, on emulated instructions."""

import pytest
import torch

from disagg_kernels.backends import Kernels
from disagg_kernels.gemv import gemv, gemv_experts, gemv_mlp
from disagg_kernels.moe import SoftLimits
from disagg_kernels.moe.reference import swiglu
from tests.support.hopper import hopper_kernels
from tests.support.quantized import random_matrix
from tests.support.tensors import assert_near

pytestmark = pytest.mark.slow
BF16 = torch.bfloat16


@pytest.fixture
def dtype():
    return BF16


@pytest.fixture
def kernels(device, monkeypatch):
    return hopper_kernels(device, monkeypatch, "gemv", "gemv_mlp", "gemv_experts")


def matrix_of(kind, device, *shape):
    """A matrix, and its exact weights."""
    if kind != "plain":
        matrix, weight = random_matrix(kind, device, *shape)
        return matrix, weight.float()
    weight = (torch.randn(shape, device=device) * shape[-1] ** -0.5).to(BF16)
    return weight, weight.float()


@pytest.mark.parametrize(("kind", "most"), [("plain", 16), ("blocks", 8), ("rows", 8)])
def test_a_token_gets_the_same_bits_in_any_batch(kernels, randn, device, kind, most):
    """A partial tile of rows, and several laps of the ring, of which the last is partial."""
    rows, columns = 139, 64 * 22 * (1 if kind == "plain" else 2)
    matrix, weight = matrix_of(kind, device, rows, columns)
    x, bias = randn(most, columns + 32)[:, 16:-16], randn(rows)
    x[1, 5] = torch.nan
    run = kernels.bind(gemv, dtype=BF16, matrices=(matrix,))
    out = run(x, matrix, bias, fp32=True)
    assert out[1].isnan().all()
    torch.testing.assert_close(out[2:], x[2:].float() @ weight.T + bias, atol=1e-4, rtol=1e-4)
    assert torch.equal(run(x[2:5], matrix, bias), out[2:5].to(BF16))
    with pytest.raises(ValueError, match="too many tokens"):
        run(randn(most + 1, columns), matrix)


def test_each_head_has_its_own_matrix(kernels, randn):
    matrices, x = randn(3, 40, 128)[:, 8:] / 11, randn(2, 5, 128)[:, 1:4]
    out = kernels.bind(gemv, dtype=BF16, matrices=(matrices,))(x, matrices)
    assert_near(out, torch.einsum("thc,hrc->thr", x.float(), matrices.float()), BF16)


@pytest.mark.parametrize(("kind", "limit"), [("blocks", 0.8), ("plain", SoftLimits(0.7, 1.2))])
def test_mlp(kernels, randn, device, kind, limit):
    (gate_up, first), (down, second) = (
        matrix_of(kind, device, *s) for s in [(512, 384), (384, 256)]
    )
    x, run = randn(3, 384), kernels.bind(gemv_mlp, dtype=BF16, matrices=(gate_up, down))
    assert_near(run(x, gate_up, down, limit), swiglu(x.float() @ first.T, limit) @ second.T, BF16)


@pytest.mark.parametrize(
    ("kind", "has_shared"), [("blocks", True), ("rows", True), ("plain", False)]
)
def test_experts(kernels, randn, device, kind, has_shared):
    """Expert -1 is another rank's, and its weight may be anything."""
    hidden, width = (128, 128) if device.type == "cpu" else (2304, 1024)
    shapes = (2 * width, hidden), (hidden, width)
    (gate_up, first), (down, second) = (matrix_of(kind, device, 5, *shape) for shape in shapes)
    shared, exact = zip(*(matrix_of(kind, device, *shape) for shape in shapes), strict=True)
    experts = torch.tensor([[4, 0], [-1, 4], [-1, -1]], dtype=torch.int32, device=device)
    weights = torch.rand(3, 2, device=device).where(experts >= 0, torch.nan)
    x, addend = randn(3, hidden), None if has_shared else randn(3, hidden)
    run = kernels.bind(gemv_experts, dtype=BF16, matrices=(gate_up, down))
    out = run(x, experts, weights, gate_up, down, 0.8, shared if has_shared else None, addend)

    def mlp(rows, first, second):
        return swiglu(rows.float() @ first.T, 0.8) @ second.T

    expected = mlp(x, *exact) if has_shared else addend.float()
    for token, choice in (experts >= 0).nonzero().tolist():
        expert = experts[token, choice]
        expected[token] += weights[token, choice] * mlp(x[token], first[expert], second[expert])
    assert_near(out, expected, BF16)


def test_it_is_offered_only_where_it_can_serve(kernels, randn, device):
    def offered(matrix, backend="auto", **overrides):
        return Kernels(device, backend, overrides).offer(gemv, dtype=BF16, matrices=(matrix,))

    weight = randn(16, 64)
    assert not offered(weight, "triton")
    assert not offered(randn(16, 72))
    assert not offered(random_matrix("mxfp4", device, 16, 256)[0])
    assert offered(weight, "reference", gemv="hopper")
    assert offered(randn(16, 72), gemv="reference")
