"""The indexer's cases. The peer only scores; ours also selects, and converts to physical rows."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.inputs import CUDA, PAGE, randn, sequences_of
from benchmarks.peers import Peers
from benchmarks.timing import (
    MOST_ERROR,
    Case,
    Peer,
    Row,
    floor_us,
    timed,
)
from disagg_kernels.backends import Kernels
from disagg_kernels.batch import Sequences
from disagg_kernels.indexer import Selection, index_select
from disagg_kernels.packing import E4M3
from disagg_kernels.paging import read_range

CONTEXT, TOP_K, HEADS, DIM = 32768, 2048, 32, 128


def cases(ours: Kernels, peers: Peers | None) -> Iterator[tuple[str, Case]]:
    for decoding in (True, False):
        yield "index_select", partial(_select, ours, peers, decoding, e4m3=True)
    for decoding in (True, False):
        yield "index_select", partial(_select, ours, None, decoding, e4m3=False)


def _select(ours: Kernels, peers: Peers | None, decoding: bool, e4m3: bool) -> Row:
    """The error is the share of the reference's rows that we did not select."""
    shapes = [(CONTEXT - 1, 1)] * 64 if decoding else [(CONTEXT - 4096, 4096)]
    sequences = sequences_of(shapes, decoding)
    q, cache = (
        randn(len(sequences.owners), HEADS, DIM),
        randn(len(shapes) * CONTEXT // PAGE, PAGE, DIM),
    )
    weights, scales = randn(len(q), HEADS).float(), None
    if e4m3:
        cache, scales = cache.to(E4M3), torch.rand(cache.shape[:2], device=CUDA)

    def bound(kernels: Kernels) -> Callable[[], Selection]:
        form = kernels.bind(index_select, dtype=q.dtype, heads=HEADS, head_dim=DIM, kept=TOP_K)
        return partial(form, q, weights, cache, sequences, TOP_K, 1, scales)

    call, expected = bound(ours), bound(Kernels(CUDA, "reference"))().rows
    selected = call().rows.sort().values
    found = selected.gather(1, torch.searchsorted(selected, expected).clamp_max(TOP_K - 1))
    error = float((found != expected).float().mean())
    if not error < MOST_ERROR:
        raise ArithmeticError(f"{error:.2%} of the rows were missed")
    peer = None
    if peers and scales is not None:
        scores = _paged_scores if decoding else _unpaged_scores
        peer = scores(peers, q.to(E4M3), weights, cache.view(torch.uint8), scales, sequences)
    moved = cache.nbytes + q.nbytes + expected.nbytes + (0 if scales is None else scales.nbytes)
    # e4m3 products run at twice the rate of bf16's.
    operations = int(sequences.positions.sum()) * HEADS * DIM * cache.element_size()
    name = ("decode" if decoding else "prefill") + ("" if e4m3 else "-bf16")
    return timed("index_select", name, call, floor_us(moved, operations), error, peer)


def _paged_scores(
    peers: Peers, q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor, sequences: Sequences
) -> Peer:
    gemm, seen = peers.deep_gemm(), sequences.positions[:, None] + 1
    pages = torch.cat([keys.flatten(1), scales.view(torch.uint8)], 1).view(-1, PAGE, 1, DIM + 4)
    plan = gemm.get_paged_mqa_logits_metadata(seen, PAGE, gemm.get_num_sms())
    inputs = (q[:, None], None), pages, weights, seen, sequences.page_table, plan, CONTEXT
    return Peer("DeepGEMM", lambda: gemm.fp8_fp4_paged_mqa_logits(*inputs))


def _unpaged_scores(
    peers: Peers, q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor, sequences: Sequences
) -> Peer:
    gemm, ends = peers.deep_gemm(), sequences.positions + 1
    keys, scales = (read_range(x, sequences.page_table[0], 0, CONTEXT) for x in (keys, scales))
    inputs = (q, None), (keys.view(E4M3), scales), weights, torch.zeros_like(ends), ends, CONTEXT
    return Peer("DeepGEMM", lambda: gemm.fp8_fp4_mqa_logits(*inputs), graphed=False)
