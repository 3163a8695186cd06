import pytest
import torch
import torch.nn.functional as F

from disagg_kernels.backends import Kernels
from disagg_kernels.moe import Clamps, Routing, SoftLimits, moe_experts, moe_route, swiglu
from tests.support.tensors import assert_near


def activate(gate_up, limit):
    gate, up = gate_up.double().chunk(2, -1)
    if isinstance(limit, SoftLimits):
        up = limit.up * (up / limit.up).tanh() if limit.up else up
        return limit.gate * (gate / limit.gate).tanh() * gate.sigmoid() * up
    if isinstance(limit, Clamps):  # as Ling-3.0 defines it
        return F.silu(gate).clamp(max=limit.up) * up.clamp(-limit.up, limit.up)
    limit = limit or torch.inf
    return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


@pytest.mark.parametrize(
    "limit", [None, 0.8, Clamps.after_silu(0.4), SoftLimits(4.0, 25.0), SoftLimits(0.5, None)]
)
def test_swiglu(kernels, randn, dtype, limit):
    gate_up = randn(5, 2 * 1100)
    assert_near(kernels.bind(swiglu)(gate_up, limit), activate(gate_up, limit), dtype)


@pytest.mark.parametrize(
    ("count", "routing"),
    [(288, Routing(8, 1, 1, True, 2.5)), (256, Routing(8, 8, 4, True, 2.5)),
     (15, Routing(3, 3, 2, False, 1.0)), (10, Routing(3, 1, 1, False, 1.0, softmax=True))],
)  # fmt: skip
def test_triton_routes_as_the_reference(device, count, routing):
    logits, bias = torch.randn(9, count, device=device), torch.randn(count, device=device) * 0.3
    logits[-1] = torch.nan
    dense = []
    for backend in ("reference", "triton"):
        experts, weights = Kernels(device, backend).bind(moe_route)(logits, bias, routing)
        assert all(len(set(row)) == routing.active for row in experts.tolist())
        assert experts.min() >= 0 and experts.max() < count and weights[-1].isnan().all()
        dense.append(torch.zeros_like(logits).scatter_(1, experts.long(), weights)[:-1])
    assert_near(dense[1], dense[0], torch.float32)


@pytest.mark.parametrize(
    ("tokens", "limit"), [(1, None), (11, SoftLimits(0.7, 1.5)), (60, 0.8), (200, None)]
)
@pytest.mark.parametrize(("hidden", "width"), [(72, 40), (256, 128)])
def test_experts(kernels, randn, dtype, device, tokens, limit, hidden, width):
    if device.type == "cpu" and hidden * tokens > 20000:
        pytest.skip("slow in the interpreter; the GPU runs it")
    x, weights = randn(tokens, hidden), randn(tokens, 2).float()
    gate_up, down = randn(5, 2 * width, hidden) * hidden**-0.5, randn(5, hidden, width)
    gate_up[2] = down[2] = torch.nan
    odds = torch.tensor([9.0, 1, 0, 1, 2], device=device).expand(tokens, -1)
    experts = odds.multinomial(2)
    activations = activate((gate_up[experts].double() * x[:, None, None]).sum(-1), limit)
    expected = ((down[experts] * activations[:, :, None]).sum(-1) * weights[..., None]).sum(1)
    addend = randn(tokens, hidden) if limit else None
    out = kernels.bind(moe_experts)(x, experts.int(), weights, gate_up, down, limit, addend)
    assert_near(out, expected + (addend if limit else 0), dtype)


@pytest.mark.parametrize(
    ("hidden", "width", "offset"),
    [(264, 136, 0), (36, 20, 0), (40, 24, 1)],
    ids=["several tiles wide", "rows off 16 bytes", "weights off 16 bytes"],
)
def test_large_batches_of_experts_that_end_around_half_a_tile(device, hidden, width, offset):
    def randn(*shape):
        values = torch.randn(offset + torch.Size(shape).numel(), device=device) * shape[-1] ** -0.5
        return values.bfloat16()[offset:].view(shape)

    counts = torch.tensor([64, 0, 65, 128, 129], device=device)
    experts = torch.repeat_interleave(counts)[torch.randperm(386), None].int()
    x = torch.randn(386, hidden, device=device).bfloat16()
    weights = torch.rand(386, 1, device=device)
    gate_up, down = randn(5, 2 * width, hidden), randn(5, hidden, width)
    gate_up[1] = down[1] = torch.nan  # the first expert's last tiles reach into these
    ours, expected = (
        Kernels(device, backend).bind(moe_experts)(x, experts, weights, gate_up, down, None)
        for backend in ("triton", "reference")
    )
    assert_near(ours, expected, torch.bfloat16)
