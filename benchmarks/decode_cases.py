"""The cases of absorbed MLA, paged GQA and the KDA step. Ours and the peer get the same inputs."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.inputs import CUDA, PAGE, randn, sequences_of
from benchmarks.peers import Peers
from benchmarks.timing import (
    Case,
    Peer,
    Row,
    checked_error,
    floor_us,
    timed,
    timed_against_floor,
)
from disagg_kernels import kda, mla
from disagg_kernels.attention import GqaCache, gqa_decode
from disagg_kernels.backends import Kernels
from disagg_kernels.batch import Sequences
from disagg_kernels.indexer import Selection
from disagg_kernels.packing import ScaleFormat, packed, record_bytes, unpacked
from disagg_kernels.rope import rope_cache_write

CONTEXT, TOP_K, RANK, SHARED, DIM = 32768, 2048, 512, 64, 128
SCALE, REFERENCE = (RANK + SHARED) ** -0.5, Kernels(CUDA, "reference")
SPARSE_DECODES = (1, 64), (16, 64), (64, 64), (128, 64), (128, 128), (64, 16), (1, 8), (4, 8)
RAGGED = [131072] + [1024] * 63


def cases(ours: Kernels, peers: Peers | None) -> Iterator[tuple[str, Case]]:
    for batch, heads in SPARSE_DECODES:
        # The peer reads the cache that we wrote, in one format or the other.
        scales: ScaleFormat = "pow2_fp32" if batch == 16 else "arbitrary_fp32"
        yield "sparse_mla_decode", partial(_sparse_decode, ours, peers, batch, heads, scales)
    for heads, in_fp8 in ((64, False), (128, False), (8, False), (64, True), (8, True)):
        yield "sparse_mla_prefill", partial(_sparse_prefill, ours, peers, heads, in_fp8)
    for batch, heads, length in ((1, 32, 32768), (64, 32, 8192), (64, 128, 8192)):
        name = f"b{batch}-h{heads}-{length // 1024}k"
        yield "dense_mla_decode", partial(_dense, ours, peers, name, [length] * batch, heads)
    yield "dense_mla_decode", partial(_dense, ours, None, "ragged-h32", RAGGED, 32)
    for name, lengths in (("b1-32k", [32768]), ("b64-8k", [8192] * 64), ("ragged", RAGGED)):
        yield "gqa_decode", partial(_gqa, ours, name, lengths)
    for batch in (64, 256):
        yield "kda_decode", partial(_kda, ours, peers, batch)


def _decoding(lengths: list[int]) -> Sequences:
    return sequences_of([(length - 1, 1) for length in lengths], decoding=True)


def _selection(queries: int, apart: int) -> Selection:
    """Each query's rows start `apart` after the last one's."""
    rows = torch.rand(queries, CONTEXT, device=CUDA).topk(TOP_K).indices
    rows = (rows + apart * torch.arange(queries, device=CUDA)[:, None]).int()
    return Selection(rows, torch.full_like(rows[:, 0], TOP_K))


def _absorbed(
    op: str,
    name: str,
    ours: Kernels,
    q: Tensor,
    cache: Tensor,
    rows: Sequences | Selection,
    read: tuple[int, int],
    peer: Callable[[], Tensor] | None,
    *chunk: Sequences,
) -> Row:
    """`read` counts the rows that are attended to, and the distinct ones among them."""

    def bound(kernels: Kernels) -> Callable[[], Tensor]:
        operation = mla.sparse_mla if isinstance(rows, Selection) else mla.dense_mla_decode
        form: Callable[..., Tensor] = kernels.bind(
            operation, dtype=q.dtype, rank=RANK, shared=SHARED
        )
        return partial(form, *q.split(RANK, 2), cache, rows, SCALE, *chunk)

    call, expected = bound(ours), bound(REFERENCE)()
    error, flash = checked_error((call(), expected)), None
    if peer:
        theirs = peer().view(len(q), -1, RANK)[:, : q.shape[1]]
        flash = Peer("FlashMLA", peer, checked_error((theirs, expected)))
    moved = read[1] * cache[0, 0].nbytes + q.nbytes + expected.nbytes
    floor = floor_us(moved, 2 * read[0] * q.shape[1] * (2 * RANK + SHARED))
    return timed(op, name, call, floor, error, flash)


def _sparse_decode(
    ours: Kernels, peers: Peers | None, batch: int, heads: int, scales: ScaleFormat
) -> Row:
    q, selection = randn(batch, heads, RANK + SHARED), _selection(batch, CONTEXT)
    cache = q.new_zeros(
        batch * CONTEXT // PAGE, PAGE, record_bytes(RANK, SHARED), dtype=torch.uint8
    )
    rows = selection.rows.flatten()
    latent, key = randn(len(rows), RANK + SHARED).split(RANK, 1)
    ours.bind(rope_cache_write)(key[:, None], latent, key, None, cache, rows, scales)
    peer = None
    if peers:
        flash, padded = peers.flash_mla(), F.pad(q, (0, 0, 0, -heads % 64))[:, None]
        plan = flash.get_mla_metadata()[0]

        def peer() -> Tensor:
            return flash.flash_mla_with_kvcache(
                padded, cache[:, :, None], None, None, RANK, plan,
                is_fp8_kvcache=True, indices=selection.rows[:, None],
            )[0]  # fmt: skip

    name, read = f"b{batch}-h{heads}", (len(rows), len(rows))
    return _absorbed("sparse_mla_decode", name, ours, q, cache, selection, read, peer)


def _sparse_prefill(ours: Kernels, peers: Peers | None, heads: int, in_fp8: bool) -> Row:
    """The peer's heads are padded to 64, and it is given an fp8 cache already dequantized."""
    q, selection = randn(4096, heads, RANK + SHARED), _selection(4096, 0)
    records, peer = randn(CONTEXT, RANK + SHARED), None
    records = packed(records, RANK, "arbitrary_fp32") if in_fp8 else records
    if peers:
        flash, padded = peers.flash_mla(), F.pad(q, (0, 0, 0, -heads % 64))
        keys = unpacked(records, RANK, q.dtype)[:, None]

        def peer() -> Tensor:
            return flash.flash_mla_sparse_fwd(padded, keys, selection.rows[:, None], SCALE)[0]

    name, read = f"h{heads}" + "-fp8" * in_fp8, (selection.rows.numel(), CONTEXT)
    cache, chunk = records.unflatten(0, (-1, PAGE)), sequences_of([(CONTEXT - 4096, 4096)], False)
    return _absorbed("sparse_mla_prefill", name, ours, q, cache, selection, read, peer, chunk)


def _dense(ours: Kernels, peers: Peers | None, name: str, lengths: list[int], heads: int) -> Row:
    sequences, q = _decoding(lengths), randn(len(lengths), heads, RANK + SHARED)
    cache, peer = randn(sum(lengths) // PAGE, PAGE, RANK + SHARED), None
    if peers:
        flash, seen = peers.flash_mla(), sequences.positions + 1
        plan = flash.get_mla_metadata()[0]

        def peer() -> Tensor:
            return flash.flash_mla_with_kvcache(
                q[:, None], cache[:, :, None], sequences.page_table, seen, RANK, plan
            )[0]

    read = sum(lengths), sum(lengths)
    return _absorbed("dense_mla_decode", name, ours, q, cache, sequences, read, peer)


def _gqa(ours: Kernels, name: str, lengths: list[int]) -> Row:
    """32 query heads on 8 key heads."""
    pools = randn(2, sum(lengths) // PAGE, PAGE, 8, DIM)
    inputs = randn(len(lengths), 32, DIM), GqaCache(pools[0], pools[1]), _decoding(lengths)
    call = partial(ours.bind(gqa_decode), *inputs, DIM**-0.5)
    error = checked_error((call(), REFERENCE.bind(gqa_decode)(*inputs, DIM**-0.5)))
    floor = floor_us(pools.nbytes)
    return timed_against_floor("gqa_decode", name, call, floor, error)


def _kda(ours: Kernels, peers: Peers | None, batch: int, heads: int = 64) -> Row:
    """The peer leaves out the convolution and the norm."""
    sequences, width = _decoding([PAGE] * batch), 3 * heads * DIM
    qkv, (gate, output_gate), beta = (
        randn(batch, width),
        randn(2, batch, heads, DIM),
        randn(batch, heads),
    )
    initial = randn(batch, heads, DIM, DIM).float(), randn(batch, 3, width)
    decay = kda.Decay(initial[0].new_zeros(heads), torch.rand(heads, DIM, device=CUDA), -5.0)
    conv_weight, norm_weight = randn(4, width).float(), randn(DIM)

    def bound(kernels: Kernels) -> tuple[Callable[[], Tensor], Tensor, Tensor]:
        states, history = (x.clone() for x in initial)
        step = kernels.bind(kda.kda_decode, dtype=qkv.dtype, head_dim=DIM)
        call = partial(
            step, qkv, gate, beta, decay, sequences, conv_weight=conv_weight, conv_history=history,
            state_cache=states, output_gate=output_gate, norm_weight=norm_weight, norm_eps=1e-5,
            out=torch.empty_like(gate),
        )  # fmt: skip
        return call, states, history

    (call, *changed), (reference, *expected) = bound(ours), bound(REFERENCE)
    error = checked_error((call(), reference()), *zip(changed, expected, strict=True))
    theirs = None
    if peers:
        q, k, v = (x.contiguous() for x in qkv.view(batch, 3, 1, heads, DIM).unbind(1))
        peer = partial(
            peers.fla_kda().fused_recurrent_kda, q, k, v, gate[:, None], beta[:, None], decay.a_log,
            decay.bias.flatten(), initial_state=initial[0], output_final_state=True,
            use_gate_in_kernel=True, use_qk_l2norm_in_kernel=True, lower_bound=-5.0,
            use_beta_sigmoid_in_kernel=True, state_v_first=True,
        )  # fmt: skip
        theirs = Peer("FLA", peer)
    floor = floor_us(2 * initial[0].nbytes + initial[1].nbytes + 3 * qkv.nbytes)
    return timed("kda_decode", f"b{batch}", call, floor, error, theirs)
