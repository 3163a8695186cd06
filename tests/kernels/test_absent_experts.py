"""Expert -1 is one that another rank holds. On every backend, its slot adds nothing."""

import pytest
import torch

from disagg_kernels.backends import Kernels
from disagg_kernels.moe import moe_experts
from disagg_kernels.moe.reference import swiglu
from disagg_kernels.quantized import hopper_four_bit, hopper_fp8, quantised_experts
from tests.support.hopper import hopper_kernels
from tests.support.quantized import random_matrix

BF16, COUNT, HIDDEN, WIDTH = torch.bfloat16, 3, 256, 128


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the rows that nothing wrote
@pytest.mark.parametrize("tokens", [4, 30], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        *((b, kind) for b in ("reference", "triton") for kind in ("bf16", "blocks", "mxfp4")),
        *(pytest.param("hopper", kind, marks=pytest.mark.slow) for kind in ("blocks", "mxfp4")),
    ],
)
def test_an_absent_expert_adds_nothing(device, backend, kind, tokens, monkeypatch):
    stored = "blocks" if kind == "bf16" else kind
    gate_up, gate_up_weight = random_matrix(stored, device, COUNT, 2 * WIDTH, HIDDEN)
    down, down_weight = random_matrix(stored, device, COUNT, HIDDEN, WIDTH)
    op, stacks, kernels = quantised_experts, (gate_up, down), Kernels(device, backend)
    if kind == "bf16":
        op, stacks = moe_experts, (gate_up_weight.to(BF16), down_weight.to(BF16))
    if backend == "hopper":
        kernels = hopper_kernels(device, monkeypatch, op.name)
        for module in (hopper_fp8, hopper_four_bit) if device.type == "cpu" else ():
            monkeypatch.setattr(module, "multiprocessors", lambda device: 1)
    run = kernels.bind(op, dtype=BF16, weights=stacks, four_bit=kind == "mxfp4")
    stacks = [op.arranged(backend, stack) for stack in stacks]

    x, addend = torch.randn(2, tokens, HIDDEN, device=device).to(BF16)
    weights = torch.rand(tokens, 2, device=device) + 0.5
    experts = torch.rand(tokens, COUNT, device=device).argsort(1)[:, :2].int()
    experts[0], experts[1::3, 0], experts[2::3, 1] = -1, -1, -1
    outputs = swiglu(x.double() @ gate_up_weight.mT, None) @ down_weight.mT
    shares = weights * (experts >= 0)
    expected = (outputs[experts, torch.arange(tokens)[:, None]] * shares[..., None]).sum(1)
    out = run(x, experts, weights, *stacks, None, None)
    limit = 0.09 if kind == "blocks" else 0.015  # for each token; fp8 inputs may be rounded
    assert not out[0].any()
    assert ((out - expected)[1:].norm(dim=1) < limit * expected[1:].norm(dim=1)).all()

    nobody = torch.full_like(experts, -1)
    assert torch.equal(run(x, nobody, weights, *stacks, None, addend), addend)
