import math

import pytest
import torch

from disagg_kernels.batch import PADDING
from disagg_kernels.indexer import Pooling, triton_select
from tests.support.tensors import PAGE, assert_near, make_spans, paged, rows_of, sequences_of

TOP_K = 16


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
        kernels.index_cache_write(new_keys, pooling, cache, sequences_of([step, PADDING], device))
        cached += kept
    whole = 41 // pool
    keys, logits = (x[: whole * pool].double().view(whole, pool, 24) for x in (keys, logits))
    expected = ((logits + bias).softmax(1) * keys).sum(1)
    assert_near(cache.flatten(0, 1)[rows_of(span, whole, PAGE // pool)], expected, dtype)
    assert cache[0].isnan().all() and pending[[0, 2]].isnan().all()


def check_selection(kernels, device, dtype, shapes, decoding, pool, top_k=TOP_K, heads=3, dim=24):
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
    rows, counts = (
        x.tolist() for x in kernels.index_select(q, weights, cache, sequences, top_k, pool)
    )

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


@pytest.mark.parametrize("pool", [1, 4])
def test_ties_and_nan_around_top_k(kernels, device, dtype, pool):
    lengths = [1, TOP_K - 1, TOP_K, TOP_K + 1, TOP_K + 4, 1300, 4 * TOP_K, 4 * TOP_K + 2]
    shapes = [(length - 1, 1) for length in lengths] + [(50, 1), (70, 3)]
    check_selection(kernels, device, dtype, shapes, True, pool)


@pytest.mark.parametrize("pool", [1, 4])
def test_prefill_in_several_slabs_of_scratch(kernels, device, dtype, pool, monkeypatch):
    monkeypatch.setattr(triton_select, "SCRATCH_SCORES", 13 * triton_select.KEYS_PER_PROGRAM)
    check_selection(kernels, device, dtype, [(0, 3), (19, 2), (9, 21)], False, pool)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")])
@pytest.mark.parametrize(("pool", "heads"), [(4, 32), (1, 64)])
@pytest.mark.parametrize("length", [1, 70], ids=["decode", "prefill"])
def test_real_widths(kernels, device, dtype, pool, heads, length):
    shapes = [(9000, length), (2040, length), (5001, length)]
    check_selection(kernels, device, dtype, shapes, length == 1, pool, 2048, heads, 128)
