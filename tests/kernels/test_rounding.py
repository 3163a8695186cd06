"""Kernels that round their output to fp8 give what rounding it afterwards would."""

import pytest
import torch

from disagg_kernels import rounding
from disagg_kernels.attention import gqa_prefill, triton_flash
from disagg_kernels.attention_residuals import depth_read
from disagg_kernels.backends import Kernels
from disagg_kernels.checks import attention, difference, residuals
from disagg_kernels.checks.draw import Draw, Paged
from disagg_kernels.hyper_connections import hyper_read
from disagg_kernels.mla import expand_latents
from disagg_kernels.norm import gated_norm, rms_norm
from disagg_kernels.rounding import Rounded, join_heads
from disagg_kernels.triton_rounding import rounded
from tests.support.hopper import hopper_kernels
from tests.support.quantized import E4M3

BF16, TOKENS = torch.bfloat16, 5


@pytest.fixture
def dtype():
    return BF16


@pytest.fixture
def kernels(device, monkeypatch):
    monkeypatch.setattr(rounding, "FEW_TOKENS", TOKENS - 1)
    return Kernels(device, "triton")


def assert_rounds(fused, plain, block, last_bit=2**-22):
    """Each value is a nearest e4m3. Ties are common in 16-bit values, and may go either way."""
    plain, apart = plain.flatten(1).double(), rounded(plain.flatten(1), block, E4M3)
    torch.testing.assert_close(fused.scales, apart.scales, rtol=last_bit, atol=0)
    exact = plain / apart.scales.repeat_interleave(block, 1)[:, : plain.shape[1]]
    ours, least = ((x.values.double() - exact).abs() for x in (fused, apart))
    assert (ours <= least + 4 * last_bit * exact.abs()).all()


@pytest.mark.parametrize(("width", "block"), [(384, 128), (384, 384), (200, 128)])
def test_rms_norm(kernels, randn, width, block):
    x, addend, weight = randn(TOKENS, width), randn(TOKENS, width), randn(width)
    norm = kernels.bind(rms_norm)
    plain, fused = (norm(x.clone(), weight, 1e-5, addend, hint) for hint in (None, block))
    assert torch.equal(fused.plain, plain)
    assert_rounds(fused, plain, block)
    assert torch.is_tensor(norm(x[1:], weight, 1e-5, None, block))  # too few tokens


@pytest.mark.parametrize(("width", "block"), [(384, 128), (200, 200)])
def test_depth_read(kernels, randn, width, block):
    x, addend, *bank = randn(4, TOKENS, width)
    rest = addend, torch.stack(bank), 2, randn(width).float() / 16, randn(width), 1e-5
    plain, fused = (kernels.bind(depth_read)(x.clone(), *rest, hint) for hint in (None, block))
    assert torch.equal(fused.plain, plain)
    assert_rounds(fused, plain, block)


@pytest.mark.parametrize("block", [128, 384])
def test_gated_norm(kernels, randn, block):
    (x, gate), weight, norm = randn(2, TOKENS, 3, 128), randn(128), kernels.bind(gated_norm)
    assert_rounds(norm(x, gate, weight, 1e-5, block), norm(x.clone(), gate, weight, 1e-5), block)
    assert norm(x, gate, weight, 1e-5, 256) is x  # a scale would span some of the heads


def test_expanded_latents(kernels, randn):
    latents, weights = randn(130, 2, 128), randn(2, 320, 128)[:, 64:]
    expand = kernels.bind(expand_latents)
    exact = torch.einsum("thr,hvr->thv", latents.double(), weights.double())
    assert_rounds(expand(latents, weights, 128), exact.to(BF16), 128, last_bit=2**-7)


@pytest.mark.parametrize("block", [128, 384])
def test_decodes_join_a_rounded_chunk(randn, block):
    x = randn(TOKENS, 3, 128)
    assert_rounds(join_heads([x[:2], rounded(x[2:].flatten(1), block, E4M3)]), x, block)


def test_the_self_check_sees_past_the_rounding(randn):
    x = randn(64, 256)
    right = rounded(x, 128, E4M3)
    assert difference(right, x) < 0.002
    assert difference(Rounded(right.values, right.scales * 1.03), x) > 0.02
    assert difference(Rounded(right.values, right.scales, x * 1.03), x) > 0.02


@pytest.mark.slow
@pytest.mark.parametrize("histories", [(0, 0), (70, 0)])
def test_hopper_attention(kernels, device, monkeypatch, histories):
    monkeypatch.setattr(triton_flash, "PIECE_TOKENS", 64)
    draw = Draw(device, BF16, 64, 0, None)
    paged = Paged(draw, list(zip(histories, (9, 5), strict=True)), decoding=False)
    q, k, v = (draw.normal(paged.tokens, 1, 128) for _ in range(3))
    inputs = q, k, v, attention._gqa_cache(draw, paged, 1, 128, BF16), paged.sequences, 0.1
    traits = dict(dtype=BF16, key_dim=128, value_dim=128)
    attend = hopper_kernels(device, monkeypatch, "gqa_prefill").bind(gqa_prefill, **traits)
    assert_rounds(attend(*inputs, 128), attend(*inputs), 128)


@pytest.mark.slow
def test_hopper_hyper_connections(kernels, device, monkeypatch):
    traits = dict(streams=4, hidden=1024)
    read = hopper_kernels(device, monkeypatch, "hyper_read").bind(hyper_read, dtype=BF16, **traits)
    fused, *_ = residuals.hyper_read(
        read, Draw(device, BF16, 64, 11, None), **traits, rounds=2, rounding=128
    )
    assert_rounds(fused, fused.plain, 128)
