"""Paged attention against plain softmax attention in fp64."""

import pytest
import torch

from disagg_kernels import backends
from disagg_kernels.attention import GqaCache, cudnn, gqa_prefill, triton_flash
from disagg_kernels.backends import Kernels
from disagg_kernels.batch import PADDING
from disagg_kernels.indexer import Selection
from disagg_kernels.mla import dense_mla_prefill
from tests.support.tensors import assert_near, make_spans, paged, sequences_of

PREFILLS = [(0, 1), (0, 150), (37, 5), (170, 70), (16, 16)]
DECODES = [(0, 1), (15, 1), (16, 1), (200, 3)]
SCALE, E4M3 = 0.2, torch.float8_e4m3fn
MLA_WIDTHS = pytest.mark.parametrize(
    ("heads", "rank", "shared"), [(3, 40, 8), (64, 512, 0), (20, 512, 64)]
)


@pytest.fixture(autouse=True)
def several_pieces_of_history(monkeypatch):
    monkeypatch.setattr(triton_flash, "PIECE_TOKENS", 80)


def scores_of(q, keys, causal):
    keys = keys.double().repeat_interleave(q.shape[1] // keys.shape[1], 1)
    scores = torch.einsum("thd,shd->hts", q.double(), keys) * SCALE
    future = torch.ones_like(scores[0], dtype=torch.bool).triu(len(keys) - len(q) + 1)
    return scores.masked_fill(future & causal, -torch.inf)


def attention(q, keys, values, causal=True):
    values = values.double().repeat_interleave(q.shape[1] // keys.shape[1], 1)
    return torch.einsum("hts,shd->thd", scores_of(q, keys, causal).softmax(-1), values)


def check_gqa(kernels, randn, shapes, decoding, heads, kv_heads, dim, scales=None):
    spans, pages = make_spans(shapes, decoding)
    keys, values = ([randn(s.cached + s.length, kv_heads, dim) for s in spans] for _ in range(2))
    dtype, sequences = keys[0].dtype, sequences_of(spans + [PADDING] * decoding, keys[0].device)
    cache = GqaCache(paged(spans, pages, keys), paged(spans, pages, values))
    if scales:  # the history is then what the cache gives back
        cache = GqaCache(
            *((pool / s).to(E4M3) for pool, s in zip(cache[:2], scales, strict=True)), *scales
        )
        for entries, scale in zip((keys, values), scales, strict=True):
            for span, x in zip(spans, entries, strict=True):
                x[: span.cached] = (x[: span.cached] / scale).to(E4M3).double() * scale
    q = randn(sum(sequences.lengths), heads + 2, dim)[:, :heads]
    if decoding:
        out = kernels.gqa_decode(q, cache, sequences, SCALE)
    else:
        k, v = (torch.cat([x[n][s.cached :] for n, s in enumerate(spans)]) for x in (keys, values))
        prefill = kernels.bind(gqa_prefill, dtype=dtype, key_dim=dim, value_dim=dim)
        out = prefill(q, k, v, cache, sequences, SCALE)
    for n, tokens in list(sequences.spans())[: len(spans)]:
        assert_near(out[tokens], attention(q[tokens], keys[n], values[n]), dtype)
    assert out.isfinite().all()


def check_mla_prefill(kernels, randn, shapes, nope, shared, value):
    (spans, pages), heads, rank = make_spans(shapes, decoding=False), 2, 32
    records = [randn(s.cached + s.length, rank + shared) for s in spans]
    sequences = sequences_of(spans, records[0].device)
    expansion = randn(heads, nope + value, rank) * rank**-0.5
    q = randn(sum(sequences.lengths), heads, nope + shared)
    prefill = kernels.bind(dense_mla_prefill, dtype=q.dtype, key_dim=nope + shared, value_dim=value)
    out = prefill(q, paged(spans, pages, records), expansion, sequences, SCALE)
    for n, tokens in sequences.spans():
        both = torch.einsum("sr,hdr->shd", records[n][:, :rank].double(), expansion.double())
        keys = torch.cat([both[..., :nope], records[n][:, None, rank:].expand(-1, heads, -1)], -1)
        assert_near(out[tokens], attention(q[tokens], keys, both[..., nope:]), q.dtype)


@pytest.mark.parametrize("decoding", [False, True], ids=["prefill", "decode"])
@pytest.mark.parametrize("shape", [(6, 2, 24), (2, 2, 128)], ids=str)
def test_gqa(kernels, randn, decoding, shape):
    check_gqa(kernels, randn, DECODES if decoding else PREFILLS, decoding, *shape)


def test_gqa_prefill_on_an_8_bit_cache(kernels, randn):
    check_gqa(kernels, randn, PREFILLS, False, 2, 2, 128, scales=(0.03, 0.7))


@pytest.mark.parametrize("widths", [(16, 8, 24), (128, 64, 128), (256, 0, 256)], ids=str)
def test_dense_mla_prefill(kernels, randn, widths):
    check_mla_prefill(kernels, randn, PREFILLS, *widths)


@pytest.mark.parametrize("dtype", [torch.bfloat16])
@pytest.mark.parametrize(
    "shapes", [[(0, 256)], [(170, 128)], [(3, 5), (90, 150), (0, 128)]], ids=str
)
@pytest.mark.parametrize("layer", ["gqa-64", "gqa-128", "mla"])
def test_cudnn_takes_the_body_and_triton_the_rest(randn, dtype, device, shapes, layer, monkeypatch):
    """Without a GPU, plain attention stands in for cuDNN, and the cutting and merging are real."""
    calls, attend = [], cudnn._attend

    def plain(q, k, v, scale, causal):
        lse = scores_of(q, k, causal).logsumexp(-1).float()
        return attention(q, k, v, causal).to(dtype).contiguous(), lse

    def counted(*arguments, causal):
        calls.append(causal)
        return (attend if device.type == "cuda" else plain)(*arguments, causal)

    if device.type == "cpu":
        monkeypatch.setattr(backends, "obstacle", lambda backend, device: None)
    elif reason := backends.obstacle("cudnn", device):
        pytest.skip(reason)
    monkeypatch.setattr(cudnn, "_attend", counted)
    monkeypatch.setattr(cudnn, "BLOCK_TOKENS", 128)
    kernels = Kernels(device, "triton", {"gqa_prefill": "cudnn", "dense_mla_prefill": "cudnn"})
    if layer == "mla":
        check_mla_prefill(kernels, randn, shapes, 128, 64, 128)
    else:
        check_gqa(kernels, randn, shapes, False, 4, 2, int(layer[4:]))
    assert len(calls) == sum(1 + cached // 80 for cached, length in shapes if length >= 128)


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
