"""Paged attention against plain softmax attention in fp64."""

import pytest
import torch

from disagg_kernels import backends
from disagg_kernels.attention import GqaCache, cudnn, gqa_decode, gqa_prefill, hopper, triton_flash
from disagg_kernels.backends import Kernels
from disagg_kernels.batch import PADDING
from disagg_kernels.mla import dense_mla_prefill
from tests.support.attention import DECODES, SCALE, attention, mla_cache, scores_of
from tests.support.hopper import hopper_kernels
from tests.support.tensors import assert_near, make_spans, paged, sequences_of

PREFILLS = [(0, 1), (0, 150), (37, 5), (170, 70), (16, 16)]
E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def several_pieces_of_history(monkeypatch):
    monkeypatch.setattr(triton_flash, "PIECE_TOKENS", 80)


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
                stored = x if decoding else x[: span.cached]
                stored[:] = (stored / scale).to(E4M3).double() * scale
    q = randn(sum(sequences.lengths), heads + 2, dim)[:, :heads]
    if decoding:
        out = kernels.bind(gqa_decode)(q, cache, sequences, SCALE)
    else:
        k, v = (torch.cat([x[n][s.cached :] for n, s in enumerate(spans)]) for x in (keys, values))
        prefill = kernels.bind(gqa_prefill, dtype=dtype, key_dim=dim, value_dim=dim)
        out = prefill(q, k, v, cache, sequences, SCALE)
    for n, tokens in list(sequences.spans())[: len(spans)]:
        assert_near(out[tokens], attention(q[tokens], keys[n], values[n]), dtype)
    assert out.isfinite().all()


def check_mla_prefill(kernels, randn, shapes, nope, shared, value, packed=False):
    (spans, pages), heads, rank = make_spans(shapes, decoding=False), 2, 32
    records = [randn(s.cached + s.length, rank + shared) for s in spans]
    sequences = sequences_of(spans, records[0].device)
    expansion = randn(heads, nope + value, rank) * rank**-0.5
    q = randn(sum(sequences.lengths), heads, nope + shared)
    widths = dict(key_dim=nope + shared, value_dim=value, shared=shared)
    prefill = kernels.bind(dense_mla_prefill, dtype=q.dtype, **widths)
    cache, records = mla_cache(spans, pages, records, rank, packed)
    out = prefill(q, cache, expansion, sequences, SCALE)
    for n, tokens in sequences.spans():
        both = torch.einsum("sr,hdr->shd", records[n][:, :rank], expansion.double())
        keys = torch.cat([both[..., :nope], records[n][:, None, rank:].expand(-1, heads, -1)], -1)
        assert_near(out[tokens], attention(q[tokens], keys, both[..., nope:]), q.dtype)


@pytest.mark.parametrize("decoding", [False, True], ids=["prefill", "decode"])
@pytest.mark.parametrize("shape", [(6, 2, 24), (2, 2, 128)], ids=str)
def test_gqa(kernels, randn, decoding, shape):
    check_gqa(kernels, randn, DECODES if decoding else PREFILLS, decoding, *shape)


@pytest.mark.parametrize("decoding", [False, True], ids=["prefill", "decode"])
def test_gqa_on_an_8_bit_cache(kernels, randn, decoding):
    check_gqa(
        kernels, randn, DECODES if decoding else PREFILLS, decoding, 2, 2, 128, scales=(0.03, 0.7)
    )


@pytest.mark.parametrize("widths", [(16, 8, 24), (128, 64, 128), (256, 0, 256)], ids=str)
def test_dense_mla_prefill(kernels, randn, widths):
    check_mla_prefill(kernels, randn, PREFILLS, *widths)


@pytest.mark.parametrize("shared", [0, 8])
def test_dense_mla_prefill_on_a_packed_cache(kernels, randn, shared):
    check_mla_prefill(kernels, randn, PREFILLS[2:], 16, shared, 24, packed=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16])
@pytest.mark.parametrize(
    "shapes", [[(0, 256)], [(170, 128)], [(3, 5), (90, 150), (0, 128)]], ids=str
)
@pytest.mark.parametrize("layer", ["gqa-64", "gqa-128", "mla", "mla-packed"])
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
    if layer.startswith("mla"):
        check_mla_prefill(kernels, randn, shapes, 128, 64, 128, layer == "mla-packed")
    else:
        check_gqa(kernels, randn, shapes, False, 4, 2, int(layer[4:]))
    assert len(calls) == sum(1 + cached // 80 for cached, length in shapes if length >= 128)


@pytest.fixture
def on_hopper(device, monkeypatch):
    if device.type == "cpu":  # few blocks, so that each has several tiles
        monkeypatch.setattr(hopper, "multiprocessors", lambda device: 2)
    monkeypatch.setattr(triton_flash, "PIECE_TOKENS", 160 if device.type == "cpu" else 1000)
    return hopper_kernels(device, monkeypatch, "gqa_prefill", "dense_mla_prefill")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16])
@pytest.mark.parametrize("layer", ["gqa", "mla"])
def test_hopper(on_hopper, randn, device, layer):
    shapes = [(0, 1), (0, 260), (170, 5)] if layer == "gqa" else [(20, 130)]
    if device.type == "cuda":
        shapes += [(2300, 2900), (128, 128), (1, 1024)]
    if layer == "mla":
        check_mla_prefill(on_hopper, randn, shapes, 128, 64, 128)
    else:
        heads = (2, 1) if device.type == "cpu" else (18, 3)
        check_gqa(on_hopper, randn, shapes, False, *heads, 128)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16])
def test_hopper_keeps_a_nan_out_of_the_sequence_before(on_hopper, randn, dtype, device):
    sequences = sequences_of(make_spans([(0, 5), (0, 9)], decoding=False)[0], device)
    q, k, v = randn(3, 14, 1, 128)
    k[5:] = v[5:] = torch.nan
    prefill = on_hopper.bind(gqa_prefill, dtype=dtype, key_dim=128, value_dim=128)
    out = prefill(q, k, v, GqaCache(*randn(2, 1, 16, 1, 128)), sequences, SCALE)
    assert_near(out[:5], attention(q[:5], k[:5], v[:5]), dtype)
