"""Paged attention against plain softmax attention in fp64."""

import pytest
import torch

from disagg_kernels.attention import triton_flash
from disagg_kernels.batch import PADDING
from disagg_kernels.indexer import Selection
from tests.support.tensors import assert_near, make_spans, paged, sequences_of

PREFILLS = [(0, 1), (0, 150), (37, 5), (170, 70), (16, 16)]
DECODES = [(0, 1), (15, 1), (16, 1), (200, 3)]
SCALE = 0.2
MLA_WIDTHS = pytest.mark.parametrize(
    ("heads", "rank", "shared"), [(3, 40, 8), (64, 512, 0), (20, 512, 64)]
)


@pytest.fixture(autouse=True)
def several_pieces_of_history(monkeypatch):
    monkeypatch.setattr(triton_flash, "PIECE_TOKENS", 80)


def attention(q, keys, values, causal=True):
    group = q.shape[1] // keys.shape[1]
    keys, values = (x.double().repeat_interleave(group, 1) for x in (keys, values))
    scores = torch.einsum("thd,shd->hts", q.double(), keys) * SCALE
    if causal:
        future = torch.ones_like(scores[0], dtype=torch.bool).triu(len(keys) - len(q) + 1)
        scores = scores.masked_fill(future, -torch.inf)
    return torch.einsum("hts,shd->thd", scores.softmax(-1), values)


@pytest.mark.parametrize("decoding", [False, True], ids=["prefill", "decode"])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(6, 2, 24), (2, 2, 128)])
def test_gqa(kernels, randn, dtype, device, decoding, heads, kv_heads, dim):
    spans, pages = make_spans(DECODES if decoding else PREFILLS, decoding)
    sequences = sequences_of(spans + [PADDING] * decoding, device)
    keys, values = ([randn(s.cached + s.length, kv_heads, dim) for s in spans] for _ in range(2))
    caches = paged(spans, pages, keys), paged(spans, pages, values)
    q = randn(sum(sequences.lengths), heads + 2, dim)[:, :heads]
    out = torch.full(q.shape, torch.nan, dtype=dtype, device=device)
    if decoding:
        kernels.gqa_decode(q, *caches, sequences, SCALE, out)
    else:
        k, v = (torch.cat([x[n][s.cached :] for n, s in enumerate(spans)]) for x in (keys, values))
        kernels.gqa_prefill(q, k, v, *caches, sequences, SCALE, out)
    for n, tokens in list(sequences.spans())[: len(spans)]:
        assert_near(out[tokens], attention(q[tokens], keys[n], values[n]), dtype)
    assert out.isfinite().all()


@pytest.mark.parametrize(("nope", "shared", "value"), [(16, 8, 24), (128, 64, 128), (256, 0, 256)])
def test_dense_mla_prefill(kernels, randn, dtype, device, nope, shared, value):
    spans, pages = make_spans(PREFILLS, decoding=False)
    sequences, heads, rank = sequences_of(spans, device), 2, 32
    records = [randn(s.cached + s.length, rank + shared) for s in spans]
    expansion = randn(heads, nope + value, rank) * rank**-0.5
    q = randn(sum(sequences.lengths), heads, nope + shared)
    out = torch.full((len(q), heads, value), torch.nan, dtype=dtype, device=device)
    kernels.dense_mla_prefill(q, paged(spans, pages, records), expansion, sequences, SCALE, out)
    for n, tokens in sequences.spans():
        both = torch.einsum("sr,hdr->shd", records[n][:, :rank].double(), expansion.double())
        keys = torch.cat([both[..., :nope], records[n][:, None, rank:].expand(-1, heads, -1)], -1)
        assert_near(out[tokens], attention(q[tokens], keys, both[..., nope:]), dtype)


@MLA_WIDTHS
def test_dense_mla_decode(kernels, randn, dtype, device, heads, rank, shared):
    spans, pages = make_spans(DECODES, decoding=True)
    sequences = sequences_of([*spans, PADDING], device)
    records = [randn(s.cached + s.length, rank + shared) for s in spans]
    q = randn(heads, 7, rank + shared).transpose(0, 1) * 0.3
    cache = paged(spans, pages, records)
    out = kernels.dense_mla_decode(q[..., :rank], q[..., rank:], cache, sequences, SCALE)
    for rows, (_, tokens) in zip(records, sequences.spans(), strict=False):
        assert_near(out[tokens], attention(q[tokens], rows[:, None], rows[:, None, :rank]), dtype)
    assert out.isfinite().all()


def check_sparse(kernels, q, cache, rows, counts, rank):
    selection = Selection(rows.int(), torch.tensor(counts, dtype=torch.int32, device=q.device))
    out = kernels.sparse_mla(q[..., :rank], q[..., rank:], cache, selection, SCALE)
    for t, count in enumerate(counts):
        chosen = cache.flatten(0, 1)[rows[t, :count][rows[t, :count] >= 0], None]
        if len(chosen):
            expected = attention(q[t, None], chosen, chosen[..., :rank], causal=False)
            assert_near(out[t, None], expected, q.dtype)
        else:
            assert not out[t].any()


@MLA_WIDTHS
@pytest.mark.parametrize("tokens", [5, 140], ids=["split", "whole"])
def test_sparse_mla_reads_only_valid_rows(kernels, randn, device, heads, rank, shared, tokens):
    if device.type == "cpu" and tokens > 5:
        tokens = 20 if rank < 512 else pytest.skip("slow in the interpreter; the GPU runs it")
    cache = randn(20, 16, rank + shared)
    cache[0] = cache[-1] = torch.nan
    rows = 16 + torch.rand(tokens, 288, device=device).argsort(1)[:, :83]
    rows[0, :16] = rows[1] = rows[2, ::3] = rows[3, :80] = -1
    rows[4, 30:] = 0  # past its count
    counts = [83, 83, 83, 83, 30] + [83] * (tokens - 5)
    check_sparse(kernels, randn(tokens, heads, rank + shared) * 0.3, cache, rows, counts, rank)


@pytest.mark.parametrize("dtype", [torch.bfloat16])
def test_a_pool_past_32_bit_addresses(kernels, randn, dtype, device):
    """Over 2^31 values, of which a CPU maps only the few that are touched."""
    pages = 2**31 // (16 * 576) + 8
    cache = torch.empty(pages, 16, 576, dtype=dtype, device=device)
    span = make_spans([(39, 1)], decoding=True)[0][0]._replace(pages=range(pages - 3, pages))
    rows = torch.arange((pages - 3) * 16, pages * 16, dtype=torch.int32, device=device)[:40]
    q, records = randn(40, 4, 576) * 0.3, randn(40, 576)
    kernels.rope_cache_write(q, records[:, :512], records[:, 512:], None, cache, rows)
    assert torch.equal(cache[-3:].flatten(0, 1)[:40], records)
    q, sequences = q[:1], sequences_of([span], device)
    out = kernels.dense_mla_decode(q[..., :512], q[..., 512:], cache, sequences, SCALE)
    assert_near(out, attention(q, records[:, None], records[:, None, :512]), dtype)
    check_sparse(kernels, q, cache, rows[None].long(), [40], 512)
