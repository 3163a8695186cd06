"""Dense and sparse MLA with absorbed weights, against plain attention in fp64."""

from typing import NamedTuple

import pytest
import torch

from disagg_kernels.attention import triton_rows, triton_split
from disagg_kernels.backends import BackendError, Kernels
from disagg_kernels.batch import PADDING, Batch
from disagg_kernels.indexer import Selection
from disagg_kernels.mla import dense_mla_decode, hopper, hopper_sparse, sparse_mla
from disagg_kernels.rope import rope_cache_write
from tests.support.attention import DECODES, SCALE, attention, mla_cache, stored
from tests.support.hopper import hopper_kernels
from tests.support.tensors import PAGE, assert_near, make_spans, poisoned, rows_of, sequences_of

FP32, BF16 = torch.float32, torch.bfloat16


class Layer(NamedTuple):
    backend: str
    dtype: torch.dtype
    heads: int
    rank: int
    shared: int
    packed: bool

    def bind(self, kernels, op):
        return kernels.bind(op, dtype=self.dtype, rank=self.rank, shared=self.shared)


def on(*layers):
    marked = [pytest.param(x, marks=[pytest.mark.slow] * (x.backend == "hopper")) for x in layers]
    return pytest.mark.parametrize("layer", marked, ids=lambda layer: "-".join(map(str, layer)))


PORTABLE = [
    Layer(backend, *rest)
    for backend in ("reference", "triton")
    for rest in [
        (FP32, 3, 40, 8, False),
        (FP32, 3, 40, 8, True),
        (FP32, 20, 300, 0, True),
        (BF16, 64, 512, 0, False),
        (BF16, 20, 512, 64, False),
        (BF16, 1, 512, 64, True),
    ]
]
HOPPER = [
    Layer("hopper", BF16, heads, 512, shared, packed)
    for heads, shared, packed in [
        *[(1, 64, True), (8, 64, False), (11, 0, True), (16, 0, False)],
        *[(17, 64, True), (64, 0, True), (70, 64, False)],
    ]
]
REAL = [layer for layer in PORTABLE + HOPPER if layer[3:5] == (512, 64)]


@pytest.fixture
def dtype(layer):
    return layer.dtype


@pytest.fixture
def kernels(layer, device, monkeypatch):
    if device.type == "cpu":  # few blocks, so that each has several tiles and tokens
        for module in (hopper, triton_rows):
            monkeypatch.setattr(module, "multiprocessors", lambda device: 4)
    if layer.backend == "hopper":
        return hopper_kernels(device, monkeypatch, "dense_mla_decode", "sparse_mla")
    return Kernels(device, layer.backend)


def check_dense(kernels, randn, layer, shapes, sharpness=0.3):
    (spans, pages), rank, width = make_spans(shapes, True), layer.rank, layer.rank + layer.shared
    records = [randn(s.cached + s.length, width) for s in spans]
    sequences = sequences_of([*spans, PADDING], records[0].device)
    q = randn(layer.heads, len(sequences.owners), width).transpose(0, 1) * sharpness
    cache, records = mla_cache(spans, pages, records, rank, layer.packed)
    decode = layer.bind(kernels, dense_mla_decode)
    out = decode(q[..., :rank], q[..., rank:], cache, sequences, SCALE)
    for rows, (_, tokens) in zip(records, sequences.spans(), strict=False):
        expected = attention(q[tokens], rows[:, None], rows[:, None, :rank])
        assert_near(out[tokens], expected, layer.dtype)
    assert not out[-1].any()


def check_sparse(kernels, layer, q, cache, records, rows, counts, prefill=None):
    selection = Selection(rows.int(), torch.tensor(counts, dtype=torch.int32, device=q.device))
    sparse, rank = layer.bind(kernels, sparse_mla), layer.rank
    out = sparse(q[..., :rank], q[..., rank:], cache, selection, SCALE, prefill)
    for t, count in enumerate(counts):
        chosen = records[rows[t, :count][rows[t, :count] >= 0], None]
        if len(chosen):
            expected = attention(q[t, None], chosen, chosen[..., :rank], causal=False)
            assert_near(out[t, None], expected, q.dtype)
        else:
            assert not out[t].any()


@on(*PORTABLE, *HOPPER)
def test_dense(kernels, randn, layer):
    check_dense(kernels, randn, layer, DECODES)


@on(*REAL)
def test_one_long_context_among_short_ones(kernels, randn, layer, device):
    long, short = (40000, 70) if device.type == "cuda" else (600, 2)
    check_dense(kernels, randn, layer, [(9, 1)] * short + [(long, 1), (70, 1)], sharpness=0.15)


@on(*[layer for layer in REAL if not layer.packed])
def test_scores_far_apart(kernels, randn, layer):
    """The running maximum grows by far more than a float's range."""
    check_dense(kernels, randn, layer, [(700, 1)], sharpness=16)


@on(*PORTABLE, *HOPPER)
@pytest.mark.parametrize("split", [True, False], ids=["split", "whole"])
def test_sparse_reads_only_valid_rows(kernels, randn, layer, device, split, monkeypatch):
    tokens = 6 if split or device.type == "cpu" else 600
    if device.type == "cpu" and not split:
        monkeypatch.setattr(triton_split.MOST_TOKENS, "value", 4)
    held, records = stored(randn(320, layer.rank + layer.shared), layer.rank, layer.packed)
    cache = held.clone().view(20, 16, -1)
    poisoned(cache[0]), poisoned(cache[-1])
    rows = 16 + torch.rand(tokens, 288, device=device).argsort(1)[:, :83]
    rows[0, :16] = rows[1] = rows[2, ::3] = rows[3, :80] = -1
    rows[4:6, 30:] = 0  # past their counts
    counts = [83, 83, 83, 83, 30, 0] + [83] * (tokens - 6)
    q = randn(tokens, layer.heads, layer.rank + layer.shared) * 0.15
    check_sparse(kernels, layer, q, cache, records, rows, counts)


@on(*[layer for layer in HOPPER if layer.heads > hopper.FEW_HEADS])
def test_blocks_share_the_heads_of_a_few_tokens(kernels, randn, layer, device, monkeypatch):
    if device.type == "cpu":  # enough blocks to cut a token into pieces too
        monkeypatch.setattr(hopper, "multiprocessors", lambda device: 10)
    tokens = hopper.FEW_TILES // -(-layer.heads // hopper.FEW_HEADS)
    held, records = stored(randn(320, layer.rank + layer.shared), layer.rank, layer.packed)
    rows = torch.rand(tokens, 320, device=device).argsort(1)[:, :150]
    rows[:, ::9] = -1
    q, counts = randn(tokens, layer.heads, records.shape[1]) * 0.15, [150, 20, 0, 99][:tokens]
    check_sparse(kernels, layer, q, held.view(20, 16, -1), records, rows, counts)


@on(*[layer for layer in REAL if layer.packed])
def test_a_latent_that_was_not_finite_stays_so_when_packed(kernels, randn, layer, device):
    cache = torch.zeros(1, 16, 656, dtype=torch.uint8, device=device)
    q, records = randn(3, 1, 576), randn(3, 576)
    records[1, 200], records[2, 3] = torch.nan, torch.inf
    rows = torch.arange(3, dtype=torch.int32, device=device)
    write = Kernels(device, "reference" if layer.backend == "reference" else "triton")
    write.bind(rope_cache_write)(q, *records.split(512, 1), None, cache, rows, "pow2_fp32")
    selection = Selection(rows[:, None], torch.ones_like(rows))
    out = layer.bind(kernels, sparse_mla)(*q.split(512, 2), cache, selection, SCALE)
    assert out.isnan().any(2).flatten().tolist() == [False, True, True]


@on(*REAL)
def test_a_pool_past_32_bit_addresses(kernels, randn, layer, device):
    """Over 2^31 values, of which a CPU maps only the few that are touched."""
    held, records = stored(randn(40, 576), 512, layer.packed)
    pages = 2**31 // (16 * 576) + 8
    cache, first = held.new_empty(pages, 16, held.shape[1]), (pages - 3) * 16
    rows = torch.arange(first, first + 40, dtype=torch.int32, device=device)
    q = randn(40, layer.heads, 576) * 0.15
    if layer.packed:
        cache.flatten(0, 1)[rows] = held
    else:
        Kernels(device, "triton").bind(rope_cache_write)(q, *held.split(512, 1), None, cache, rows)
    span = make_spans([(39, 1)], decoding=True)[0][0]._replace(pages=range(pages - 3, pages))
    selection = Selection(rows[None], torch.full_like(rows[:1], 40))
    for op, where in ((dense_mla_decode, sequences_of([span], device)), (sparse_mla, selection)):
        out = layer.bind(kernels, op)(*q[:1].split(512, 2), cache, where, SCALE)
        assert_near(out, attention(q[:1], records[:, None], records[:, None, :512]), BF16)


@on(HOPPER[0])
def test_what_hopper_cannot_serve_is_named(kernels, layer):
    with pytest.raises(BackendError, match=r"hopper cannot serve sparse_mla .* latents of 512"):
        layer._replace(rank=256).bind(kernels, sparse_mla)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")])
@pytest.mark.parametrize("tokens", [100, 1000])
@on(*HOPPER)
def test_a_full_gpu_gives_the_same_bits_every_time(kernels, randn, layer, device, tokens):
    cache = stored(randn(65536, 512 + layer.shared), 512, layer.packed)[0].view(1024, 64, -1)
    rows = torch.randint(-1, 65536, (tokens, 2048), dtype=torch.int32, device=device)
    selection = Selection(rows, rows[:, 0].abs() % 2049)
    q, sparse = randn(tokens, layer.heads, 512 + layer.shared), layer.bind(kernels, sparse_mla)
    results = [sparse(q[..., :512], q[..., 512:], cache, selection, SCALE) for _ in range(8)]
    assert all(torch.equal(result, results[0]) for result in results)


@on(
    *(
        Layer("hopper", BF16, *x)
        for x in [(8, 512, 0, False), (32, 512, 64, True), (3, 512, 0, True)]
    )
)
def test_long_chunks_among_other_tokens(kernels, randn, layer, device, monkeypatch):
    """They are unpacked once, and tokens of few heads share tiles. A remainder goes alone."""
    cached, length, top_k = (150, 17, 20) if device.type == "cpu" else (9000, 1101, 300)
    monkeypatch.setattr(hopper_sparse, "LEAST_TOKENS", 8)
    monkeypatch.setattr(hopper_sparse, "SPARSEST_UNION", 16)
    spans, pages = make_spans([(30, 1), (cached, length), (5, 2), (0, 8)], decoding=False)
    spans[0], width = spans[0]._replace(decoding=True), layer.rank + layer.shared
    records = [randn(s.cached + s.length, width) for s in spans]
    cache, records = mla_cache(spans, pages, records, layer.rank, layer.packed)
    by_row, chosen = records[0].new_full((pages * PAGE, width), torch.nan), []
    for span, own in zip(spans, records, strict=True):
        physical = torch.tensor(rows_of(span, len(own)))
        by_row[physical] = own
        for seen in range(span.cached + 1, len(own) + 1):
            chosen.append(physical[torch.randperm(seen)[:top_k]])
    counts = [len(rows) for rows in chosen]
    rows = torch.nn.utils.rnn.pad_sequence(chosen, batch_first=True).to(device)
    rows[:, 2::7], counts[3] = -1, 0
    q = randn(layer.heads, len(rows), width).transpose(0, 1) * 0.3
    prefill = Batch.build(spans, PAGE, device).prefill
    check_sparse(kernels, layer, q, cache, by_row, rows, counts, prefill)
