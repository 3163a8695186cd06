import math
from functools import partial

import pytest
import torch

from disagg_kernels.backends import Kernels
from disagg_kernels.batch import PADDING
from disagg_kernels.indexer import Pooling, hadamard, hopper, index_cache_write, index_select, slabs
from disagg_kernels.indexer.reference import rounded_queries
from disagg_kernels.packing import quantized
from tests.support.hopper import hopper_kernels
from tests.support.tensors import (
    PAGE,
    assert_near,
    make_spans,
    paged,
    poisoned,
    rows_of,
    sequences_of,
)

TOP_K, BF16, E4M3 = 16, torch.bfloat16, torch.float8_e4m3fn
KEY_FORMATS = pytest.mark.parametrize("e4m3", [False, True], ids=["plain", "e4m3"])


@pytest.mark.parametrize("pool", [1, 4, 16])
def test_keys_are_pooled_across_steps_and_rejected_tokens(kernels, randn, dtype, device, pool):
    steps = [(1, 1), (2, 2), (3, 0), (6, 1), (19, 19), (5, 3), (1, 1), (14, 14)]  # (length, kept)
    (span,), pages = make_spans([(0, 41)], decoding=True)
    keys, logits, bias = randn(41, 24), randn(41, 24), randn(pool, 24).float()
    cache = torch.full((pages, PAGE // pool, 24), torch.nan, dtype=dtype, device=device)
    pending = torch.full((3, 2, pool, 24), torch.nan, dtype=dtype, device=device)
    cached = 0
    for length, kept in steps:
        step = span._replace(cached=cached, length=length, kept=kept)
        new_keys, new_logits = (
            torch.cat([x[cached : cached + kept], randn(length - kept + 1, 24)])
            for x in (keys, logits)
        )
        pooling = Pooling(new_logits, bias, pending) if pool > 1 else None
        kernels.bind(index_cache_write)(
            new_keys, pooling, cache, sequences_of([step, PADDING], device)
        )
        cached += kept
    whole = 41 // pool
    keys, logits = (x[: whole * pool].double().view(whole, pool, 24) for x in (keys, logits))
    expected = ((logits + bias).softmax(1) * keys).sum(1)
    assert_near(cache.flatten(0, 1)[rows_of(span, whole, PAGE // pool)], expected, dtype)
    assert cache[0].isnan().all() and pending[[0, 2]].isnan().all()


@pytest.mark.parametrize("scale_format", ["arbitrary_fp32", "pow2_fp32"])
@pytest.mark.parametrize("pool", [1, 4])
def test_e4m3_keys_have_a_scale_each(kernels, randn, dtype, device, scale_format, pool):
    (span,), pages = make_spans([(0, 22)], decoding=False)
    keys, sequences = randn(22, 24) * randn(22, 1).exp(), sequences_of([span], device)
    keys[:pool] = 0
    pooling = Pooling(randn(22, 24), randn(pool, 24).float(), randn(2, 2, pool, 24))
    plain = poisoned(keys.new_empty(pages, PAGE // pool, 24))
    cache, scales = plain.to(E4M3), plain[..., 0].float().contiguous()
    write = partial(kernels.bind(index_cache_write), keys, pooling if pool > 1 else None)
    write(plain, sequences)
    write(cache, sequences, scales, scale_format)
    written = ~plain[..., 0].isnan()
    assert written.sum() == 22 // pool and scales[~written].isnan().all()
    exact, scales = plain[written].double().abs().amax(1) / 448, scales[written]
    if scale_format == "pow2_fp32":
        exact = 2 ** exact.clamp_min(1e-4).log2().ceil()
    assert torch.equal(scales[exact > 0], exact[exact > 0].float())
    expected = (plain[written].float() / scales[:, None]).to(E4M3)
    assert torch.equal(cache.float()[written], expected.float())


@pytest.mark.parametrize("pool", [1, 4])
@pytest.mark.parametrize("dtype", [BF16])
def test_a_finished_key_is_rotated_before_it_is_rounded(kernels, randn, device, pool):
    (span,), pages = make_spans([(0, 9)], decoding=False)
    keys, sequences = randn(9, 32), sequences_of([span], device)
    pooling = Pooling(randn(9, 32), randn(pool, 32).float(), randn(2, 2, pool, 32))
    plain = poisoned(keys.new_empty(pages, PAGE // pool, 32))
    cache, scales = plain.to(E4M3), plain[..., 0].float().contiguous()
    write = partial(kernels.bind(index_cache_write), keys, pooling if pool > 1 else None)
    write(plain, sequences)
    write(cache, sequences, scales, "arbitrary_fp32", rotate=True)
    written = ~plain[..., 0].isnan()
    signs = [[(-1) ** (i & j).bit_count() for j in range(32)] for i in range(32)]
    expected = plain[written].float() @ torch.tensor(signs, device=device).float() / 8
    stored = (cache.float() * scales[..., None])[written]
    assert len(stored) == 9 // pool
    torch.testing.assert_close(stored, expected, rtol=2**-4, atol=1e-4)  # e4m3's half step


@pytest.mark.parametrize(("in_queries", "gain"), [(True, 0.1), (False, -0.02)])
def test_what_the_rotation_does_to_recall(in_queries, gain):
    """Of the top 512 of 8,192 keys in e4m3, with four outlier channels. It gains much where queries
    have them too, and loses little where they do not. `pytest -rP` shows the figures."""
    torch.manual_seed(0)
    q, keys, weights = torch.randn(16, 32, 128), torch.randn(8192, 128), torch.randn(16, 32)
    outliers = torch.tensor([20, 16, -14, 12])
    keys[:, :4] += outliers
    q[..., :4] += outliers * in_queries

    def best(q, weights, keys):
        scores = (weights[:, None] @ (q @ keys.T).relu())[:, 0]
        return scores >= scores.topk(512).values[:, -1:]

    def recall(matrix):
        values, scales = quantized(keys @ matrix, "pow2_fp32")
        rounded, scaled = rounded_queries(q @ matrix, weights, E4M3)
        chosen = best(rounded.float(), scaled, values.view(E4M3).float() * scales[:, None])
        return float(chosen[best(q, weights, keys)].float().mean())

    without, rotated = recall(torch.eye(128)), recall(hadamard(128, torch.float32, q.device))
    print(f"recall {without:.2f} without the rotation, {rotated:.2f} with it")
    assert rotated > without + gain


def check_selection(
    kernels, device, dtype, shapes, decoding, pool, e4m3, top_k=TOP_K, heads=3, dim=24
):
    """Small integers: every score is exact on every backend, and ties are common."""

    def integers(*shape):
        return torch.randint(-2, 3, shape, device=device).to(dtype)

    spans, pages = make_spans(shapes, decoding)
    sequences = sequences_of(spans + [PADDING] * decoding, device)
    keys = [integers((s.cached + s.length) // pool, dim) for s in spans]
    keys[-1][1::7] = torch.nan
    keys[-2][:] = torch.nan
    q, weights = integers(len(sequences.owners), heads, dim), integers(len(sequences.owners), heads)
    weights[sum(s.length for s in spans) - 1] = 0
    cache = paged(spans, pages, keys, PAGE // pool)
    q_given, key_scales = q, None
    if e4m3:  # rounding the query undoes the noise that it is given here
        scales = [integers(len(own)).float() / 2 + 1.5 for own in keys]
        cache, key_scales = cache.to(E4M3), paged(spans, pages, scales, PAGE // pool)
        keys = [own * scale[:, None] for own, scale in zip(keys, scales, strict=True)]
        q *= 2.0 ** integers(len(q), heads, 1)
        q_given = q * (1 + integers(*q.shape) / 64)
    select = kernels.bind(index_select, dtype=dtype, heads=heads, head_dim=dim, kept=top_k // pool)
    selection = select(q_given, weights, cache, sequences, top_k, pool, key_scales)
    rows, counts = (x.tolist() for x in selection)

    for span, own, (_, tokens) in zip(spans, keys, sequences.spans(), strict=False):
        products = (q[tokens].double() @ own.double().T).relu()
        all_scores = (weights[tokens, :, None] * products).sum(1).tolist()
        physical = rows_of(span, span.cached + span.length)
        for t, scores in enumerate(all_scores):
            seen = span.cached + t + 1
            ranked = [(math.inf if math.isnan(s) else -s, n) for n, s in enumerate(scores)]
            best = sorted(n for _, n in sorted(ranked[: seen // pool])[: top_k // pool])
            positions = [n * pool + i for n in best for i in range(pool)]
            expected = [physical[p] for p in [*positions, *range(seen // pool * pool, seen)]]
            assert counts[tokens.start + t] == len(expected)
            assert rows[tokens.start + t] == expected + [-1] * (top_k + pool - 1 - len(expected))
    if decoding:
        assert counts[-1] == 0 and set(rows[-1]) == {-1}


def around(top_k):
    lengths = [1, top_k - 1, top_k, top_k + 1, top_k + 4, 1300, 4 * top_k, 4 * top_k + 2]
    return [(length - 1, 1) for length in lengths] + [(50, 1), (70, 3)]


@KEY_FORMATS
@pytest.mark.parametrize("pool", [1, 4])
def test_ties_and_nan_around_top_k(kernels, device, dtype, pool, e4m3):
    check_selection(kernels, device, dtype, around(TOP_K), True, pool, e4m3)


@pytest.mark.parametrize(("pool", "e4m3"), [(1, False), (4, False), (4, True)])
def test_prefill_in_several_slabs_of_scratch(kernels, device, dtype, pool, e4m3, monkeypatch):
    monkeypatch.setattr(slabs, "SCRATCH_SCORES", 13 * slabs.ROW_MULTIPLE)
    check_selection(kernels, device, dtype, [(0, 3), (19, 2), (9, 21)], False, pool, e4m3)


@pytest.fixture
def on_hopper(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(hopper, "multiprocessors", lambda device: 3)
    return hopper_kernels(device, monkeypatch, "index_select")


@pytest.mark.parametrize(("pool", "e4m3", "heads"), [(1, True, 40), (4, False, 32)])
@pytest.mark.parametrize("decoding", [True, False], ids=["decode", "prefill"])
@pytest.mark.slow
def test_hopper(on_hopper, device, pool, e4m3, heads, decoding, monkeypatch):
    monkeypatch.setattr(slabs, "SCRATCH_SCORES", 46 * slabs.ROW_MULTIPLE)
    shapes = around(TOP_K) if decoding else [(600, 22), (19, 2), (9, 21)]
    check_selection(on_hopper, device, BF16, shapes, decoding, pool, e4m3, TOP_K, heads, 128)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")])
@pytest.mark.parametrize("backend", ["triton", "hopper"])
@pytest.mark.parametrize(("pool", "heads"), [(4, 32), (1, 64)])
@pytest.mark.parametrize("length", [1, 70], ids=["decode", "prefill"])
@KEY_FORMATS
def test_real_widths(request, device, backend, pool, heads, length, e4m3):
    kernels = (
        Kernels(device, backend) if backend == "triton" else request.getfixturevalue("on_hopper")
    )
    shapes = [
        (70000 if length == 1 else 9000, length),
        (2040, length),
        (2140, length),
        (5001, length),
    ]
    check_selection(kernels, device, BF16, shapes, length == 1, pool, e4m3, 2048, heads, 128)


@pytest.mark.slow
@pytest.mark.parametrize("order", ["random", "rising", "tied", "best in the sample"])
def test_hopper_top_k_of_a_long_row(on_hopper, device, order):
    """The last two give too many candidates and too few, so that the whole row is searched."""
    count, top_k = 8192, 600
    (span,), pages = make_spans([(count - 1, 1)], decoding=True)
    scores = torch.randperm(count, device=device).float() + 1
    if order == "rising":
        scores = scores.sort().values
    elif order == "tied":
        scores = scores.clamp_max(100)
    elif order != "random":  # the sample is the first four of each sixteen
        scores.view(-1, 16)[:, :4] += count
    keys = torch.eye(1, 128, device=device).repeat(count, 1)
    cache, scales = paged([span], pages, [keys]).to(E4M3), paged([span], pages, [scores])
    select = on_hopper.bind(index_select, dtype=BF16, heads=32, head_dim=128, kept=top_k)
    q, weights = keys[:1].bfloat16().repeat(1, 32, 1), torch.ones(1, 32, device=device)
    rows = select(q, weights, cache, sequences_of([span], device), top_k, 1, scales).rows
    best = scores.sort(descending=True, stable=True).indices[:top_k].sort().values
    assert torch.equal(rows[0].cpu(), torch.tensor(rows_of(span, count))[best.cpu()].int())
