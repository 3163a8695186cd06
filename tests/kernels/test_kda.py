"""Both backends against the token-by-token definition in fp64."""

import pytest
import torch
import torch.nn.functional as F

from disagg_kernels.batch import PADDING
from disagg_kernels.conv import conv
from disagg_kernels.kda import Decay, Uncommitted, hopper_decode, kda_decode, triton_prefill
from disagg_kernels.kda.commit import commit
from disagg_kernels.norm import gated_norm, rms_norm
from tests.support.hopper import hopper_kernels
from tests.support.kda import Problem, recurrence
from tests.support.tensors import assert_near, make_spans, same_bits, sequences_of

BOUNDS = pytest.mark.parametrize("bound", [-5.0, None], ids=["bounded", "softplus"])


@BOUNDS
@pytest.mark.parametrize("bias_range", [(-10, 0), (-3, 40)], ids=["slow", "abrupt"])
def test_ragged_prefill(kernels, randn, bound, bias_range):
    Problem(randn, [1, 64, 65, 130, 7], 2, 24, bound, bias_range).check(kernels)


@BOUNDS
def test_prefill_at_the_real_width(kernels, randn, bound):
    Problem(randn, [150, 33], 2, 128, bound).check(kernels)


@BOUNDS
def test_a_long_sequence_keeps_all_its_history(kernels, randn, device, bound, monkeypatch):
    """Long and narrow enough to be split into groups, beside a sequence that is not."""
    monkeypatch.setattr(triton_prefill, "multiprocessors", lambda device: 132)
    dim = 128 if device.type == "cuda" else 16
    Problem(randn, [1400, 70, 300], 1, dim, bound, (-14, -6)).check(kernels)


def test_repeated_keys_stay_finite_and_accurate(kernels, randn, device):
    tokens, dim = (16384, 128) if device.type == "cuda" else (1024, 32)
    Problem.with_repeated_keys(randn, tokens, dim).check(kernels)


@pytest.mark.parametrize("dim", [16, 128])
def test_checkpoints_at_any_offset(kernels, randn, dim):
    problem = Problem(randn, [150, 40, 128, 70], 1, dim, -5.0)
    offsets, rows = [80, 0, 64, 70], [7, -1, 5, 8]
    problem.check(kernels, problem.checkpoints(offsets, rows))
    for n in (0, 2, 3):
        expected = problem.expected(n, offsets[n])[1]
        assert_near(problem.states[rows[n]], expected, problem.inputs[0].dtype)
    assert problem.states[6].isnan().all()


@pytest.mark.parametrize(
    ("offsets", "rows", "complaint"),
    [
        ([8, 21], [3, 4], "offset 21 is outside 20 tokens"),
        ([8, -1], [3, 4], "offset -1"),
        ([8, 8], [3, -1], "row -1 does not exist"),
        ([8, 8], [3, 3], "same row"),
        ([8, 8], [3, 99], "row does not exist"),
        ([8], [3], "one checkpoint a sequence"),
    ],
)
def test_a_checkpoint_is_never_dropped_silently(kernels, randn, offsets, rows, complaint):
    problem = Problem(randn, [10, 20], 1, 16, -5.0)
    with pytest.raises(ValueError, match=complaint):
        problem.run(kernels, problem.checkpoints(offsets, rows))


def test_the_checkpoints_of_other_sequences_are_refused(kernels, randn):
    problem, other = (Problem(randn, lengths, 1, 16, -5.0) for lengths in ([10, 20], [20, 10]))
    with pytest.raises(ValueError, match="other sequences"):
        problem.run(kernels, other.checkpoints([15, 0], [3, 4]))


def convolve(past, x, weight):
    inputs = torch.cat([past, x]).double()
    return F.silu(sum(inputs[tap : tap + len(x)] * w for tap, w in enumerate(weight)))


def unrolled(ring, length):
    """The last three inputs of `length`, oldest first."""
    rows = [ring[p % 3] if p >= 0 else torch.zeros_like(ring[0]) for p in range(length - 3, length)]
    return torch.stack(rows)


def test_conv_carries_its_history(kernels, randn, dtype, device):
    spans, _ = make_spans([(0, 1), (5, 2), (0, 40), (9, 19), (1, 3)], decoding=False)
    sequences, channels = sequences_of(spans, device), 264
    x, weight = randn(65, channels + 8)[:, 8:], randn(4, channels).float()
    history = randn(6, 3, channels)
    pasts = [unrolled(history[s.slot], s.cached) for s in spans]
    history[0] = torch.nan
    for span in spans:
        history[span.slot, span.cached :] = torch.nan
    out = kernels.bind(conv)(x, weight, history, sequences)
    for n, tokens in sequences.spans():
        assert_near(out[tokens], convolve(pasts[n], x[tokens], weight), dtype)
        latest = unrolled(history[spans[n].slot], spans[n].cached + spans[n].length)
        assert torch.equal(latest, torch.cat([pasts[n], x[tokens]])[-3:])
    assert history[0].isnan().all()


def normed(x, gate, weight, silu):
    x, opened = x.double(), (F.silu if silu else torch.sigmoid)(gate.double())
    return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight * opened


@pytest.mark.parametrize("shape", [(5, 72), (5, 3, 24)], ids=str)
@pytest.mark.parametrize("adding", [False, True])
def test_rms_norm(kernels, randn, dtype, shape, adding):
    x, weight = randn(shape[0], shape[1] + 8, *shape[2:])[:, 8:], randn(shape[-1])
    addend, weight = (randn(*shape), weight) if adding else (None, weight.float())
    total = x.double() + (addend if adding else 0)
    expected = total / (total.square().mean(-1, keepdim=True) + 0.3).sqrt() * weight
    assert_near(kernels.bind(rms_norm)(x, weight, 0.3, addend), expected, dtype)
    assert_near(x, total, dtype)


@pytest.mark.parametrize("silu", [False, True])
def test_gated_norm(kernels, randn, dtype, silu):
    x, gate, weight = randn(13, 3, 24), randn(13, 5, 24)[:, 2:], randn(24)
    expected = normed(x, gate, weight, silu)
    assert_near(kernels.bind(gated_norm)(x, gate, weight, 1e-5, silu=silu), expected, dtype)


DEFERRED = pytest.mark.parametrize("deferred", [False, True], ids=["at once", "deferred"])


@BOUNDS
@DEFERRED
@pytest.mark.parametrize("dim", [24, 128])
def test_decode(kernels, randn, dtype, device, bound, dim, deferred):
    check_decode(kernels, randn, dtype, device, bound, dim, deferred)


@BOUNDS
@DEFERRED
@pytest.mark.parametrize("dtype", [torch.bfloat16])
@pytest.mark.slow
def test_decode_on_hopper_in_either_form(randn, dtype, device, bound, deferred, monkeypatch):
    kernels, states = hopper_kernels(device, monkeypatch, "kda_decode"), []
    for few_blocks in (0, 128):
        torch.manual_seed(0)
        monkeypatch.setattr(hopper_decode, "FEW_BLOCKS", few_blocks)
        states.append(check_decode(kernels, randn, dtype, device, bound, 128, deferred))
    assert same_bits(*states)


def check_decode(kernels, randn, dtype, device, bound, dim, deferred):
    """Two steps. Deferred, each keeps only some of its tokens, and the second's are committed
    without a third. Returns the pool of states."""
    spans, _ = make_spans([(7, 3), (0, 4), (9, 11), (1, 7)], decoding=True)
    steps, heads = [[(1, 1), (3, 1), (6, 5), (3, 2)], [(2, 1), (1, 1), (5, 2), (4, 4)]], 2
    weight, norm_weight = randn(4, 3 * heads * dim).float(), randn(dim)
    decay = Decay(randn(heads).float(), randn(heads, dim).float() - 3, bound)
    silu = bound is None  # as in Gated DeltaNet
    history, states = randn(6, 3, 3 * heads * dim), randn(6, heads, dim, dim).float()
    old_history, old_states = history.clone(), states.clone()
    pasts = [unrolled(old_history[span.slot], span.cached) for span in spans]
    exact = [old_states[span.slot] * bool(span.cached) for span in spans]
    history[spans[1].slot] = states[spans[1].slot] = torch.nan
    left = Uncommitted(
        torch.zeros(6, dtype=torch.int32, device=device),
        states.new_full((6, 6, heads, 3, dim), torch.nan),
        history.new_full((6, 6, 3 * heads * dim), torch.nan),
    )

    for step in steps:
        spans = [span._replace(length=n) for span, (n, _) in zip(spans, step, strict=True)]
        sequences = sequences_of([*spans, PADDING], device)
        count = len(sequences.owners)
        qkv, raw_beta = randn(count, 3 * heads * dim), randn(count, heads)
        raw_gate, output_gate = randn(2, count, heads, dim)
        out = kernels.bind(kda_decode, dtype=dtype, head_dim=dim)(
            qkv, raw_gate, raw_beta, decay, sequences, silu,
            conv_weight=weight, conv_history=history, state_cache=states, output_gate=output_gate,
            norm_weight=norm_weight, norm_eps=1e-5, out=torch.full_like(raw_gate, torch.nan),
            uncommitted=left if deferred else None,
        )  # fmt: skip
        assert out[-1].isfinite().all()
        for span, (n, tokens) in zip(spans, sequences.spans(), strict=False):
            if deferred:  # what a snapshot would hold
                assert_near(states[span.slot], exact[n], dtype)
                assert torch.equal(unrolled(history[span.slot], span.cached), pasts[n])
            mixed = convolve(pasts[n], qkv[tokens], weight).view(-1, 3, heads, dim)
            inputs = *mixed.unbind(1), raw_gate[tokens], raw_beta[tokens]
            expected = recurrence(exact[n], *inputs, decay)[0]
            assert_near(
                out[tokens], normed(expected, output_gate[tokens], norm_weight, silu), dtype
            )
            left.accepted[span.slot] = kept = step[n][deferred]
            exact[n] = recurrence(exact[n], *(x[:kept] for x in inputs), decay)[1]
            pasts[n] = torch.cat([pasts[n], qkv[tokens][:kept]])[-3:]
            spans[n] = span._replace(cached=span.cached + kept)

    for span, state, past in zip(spans, exact, pasts, strict=True):
        if deferred:
            commit(left, states, history, span.slot, span.cached)
        assert_near(states[span.slot], state, dtype)
        assert torch.equal(unrolled(history[span.slot], span.cached), past)
    for unused in (0, -1):
        assert same_bits(states[unused], old_states[unused])
        assert same_bits(history[unused], old_history[unused])
    return states
