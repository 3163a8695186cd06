"""The prefill kernels' cases. Each gives ours and the peer the same inputs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.inputs import CUDA, PAGE, paged, randn, sequences_of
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
from disagg_kernels import attention, kda, mla
from disagg_kernels.backends import Kernels
from disagg_kernels.batch import Sequences
from disagg_kernels.conv import conv
from disagg_kernels.hyper_connections import Connection, Mixing, Written, hyper_read
from disagg_kernels.norm import gated_norm
from disagg_kernels.rope import Rotation, rope_cache_write
from disagg_kernels.rounding import plain

TOKENS, HISTORY, DIM = 8192, 24576, 128
KDA_CASES = {
    "1x8192-h12": ([8192], 12),
    "1x8192-h32": ([8192], 32),
    "1x8192-h64": ([8192], 64),
    "1x8192-h96": ([8192], 96),
    "ragged-h64": ([1300, 547, 2048, 963, 271, 3063], 64),
    "8x1024-h64": ([1024] * 8, 64),
    "1x32768-h12": ([32768], 12),
}


def cases(ours: Kernels, peers: Peers | None) -> Iterator[tuple[str, Case]]:
    for name, shape in KDA_CASES.items():
        yield "kda_prefill", partial(_kda, ours, name, *shape, -5.0, peers)
    yield "kda_prefill", partial(_kda, ours, "1x8192-h32-softplus", [8192], 32, None, None)
    for cached in (0, HISTORY):
        yield "paged_prefill_attention", partial(_gqa, ours, cached)
        yield "paged_prefill_attention", partial(_mla, ours, cached)
    yield "rope_cache_write", partial(_rope_cache_write, ours)
    yield "conv", partial(_conv, ours)
    yield "gated_norm", partial(_gated_norm, ours)
    for tokens in (1, TOKENS):
        yield "hyper_read", partial(_hyper_read, ours, tokens)


def _prefill(lengths: list[int], cached: int = 0) -> Sequences:
    return sequences_of([(cached, length) for length in lengths], decoding=False)


def _kda(
    ours: Kernels,
    name: str,
    lengths: list[int],
    heads: int,
    bound: float | None,
    peer: Peers | None,
) -> Row:
    """Channels remember from one token to thousands, so history matters."""
    sequences, tokens = _prefill(lengths, cached=1), sum(lengths)
    q, k, v, gate = (randn(tokens, heads, DIM) for _ in range(4))
    beta, initial = randn(tokens, heads), randn(len(lengths), heads, DIM, DIM).float()
    decay = kda.Decay(initial.new_zeros(heads), -10 * torch.rand(heads, DIM, device=CUDA), bound)

    def run(kernels: Kernels) -> tuple[Callable[[], Tensor], Tensor]:
        op = kernels.bind(kda.kda_prefill, dtype=q.dtype, head_dim=DIM, lower_bound=bound)
        states, out = initial.clone(), torch.full_like(v, torch.nan)
        call = partial(
            op, q, k, v, gate, beta, decay, cu_seqlens=sequences.starts, lengths=lengths,
            state_cache=states, state_indices=sequences.slots,
            has_initial_state=sequences.has_state, out=out,
        )  # fmt: skip
        return call, states

    (call, states), (reference, expected_states) = run(ours), run(Kernels(CUDA, "reference"))
    expected = reference()
    error = checked_error((call(), expected), (states, expected_states))
    theirs = None
    if peer:
        flash, out, final = peer.flash_kda(), torch.empty_like(v), torch.empty_like(initial)
        scratch = v.new_empty(
            flash.get_workspace_size(tokens, heads, len(lengths)), dtype=torch.uint8
        )
        inputs = [x[None] for x in (q, k, v, gate, beta)]
        theirs = Peer(
            "FlashKDA",
            lambda: flash.fwd(
                *inputs, DIM**-0.5, out[None], scratch, *decay, sequences.starts, initial, final
            ),
        )
    return timed("kda_prefill", name, call, floor_us(5 * v.nbytes), error, theirs)


def _gqa(ours: Kernels, cached: int) -> Row:
    sequences = _prefill([TOKENS], cached)
    q, (k, v) = randn(TOKENS, 32, DIM), randn(2, cached + TOKENS, 32, DIM)
    cache = attention.GqaCache(paged(k, sequences), paged(v, sequences))

    def run(kernels: Kernels) -> Tensor:
        op = kernels.bind(attention.gqa_prefill, dtype=q.dtype, key_dim=DIM, value_dim=DIM)
        return plain(op(q, k[cached:], v[cached:], cache, sequences, DIM**-0.5))

    return _attention(ours, run, q, k, v)


def _mla(ours: Kernels, cached: int) -> Row:
    """Our time includes expanding the latents; the peer is given keys and values."""
    sequences = _prefill([TOKENS], cached)
    q, records = randn(TOKENS, 32, 192), randn(cached + TOKENS, 576)
    expansion, cache = randn(32, 256, 512) * 512**-0.5, paged(records, sequences)
    k, v = torch.einsum("sr,hdr->shd", records[:, :512], expansion).split(DIM, 2)
    k = torch.cat([k, records[:, None, 512:].expand(-1, 32, -1)], 2)

    def run(kernels: Kernels) -> Tensor:
        widths = dict(key_dim=192, value_dim=DIM, shared=64)
        op = kernels.bind(mla.dense_mla_prefill, dtype=q.dtype, **widths)
        return plain(op(q, cache, expansion, sequences, 192**-0.5))

    return _attention(ours, run, q, k, v)


def _attention(
    ours: Kernels, run: Callable[[Kernels], Tensor], q: Tensor, k: Tensor, v: Tensor
) -> Row:
    """The peer has unpaged inputs, a head at a time, and does not merge its two results."""
    (tokens, heads, dim), cached = q.shape, len(k) - len(q)
    error = checked_error((run(ours), run(Kernels(CUDA, "reference"))))
    pieces = q, k[cached:], v[cached:], k[:cached], v[:cached]
    q, k, v, old_k, old_v = (x.transpose(0, 1)[None].contiguous() for x in pieces)

    def peer() -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            F.scaled_dot_product_attention(q, k, v, is_causal=True)
            if cached:
                F.scaled_dot_product_attention(q, old_k, old_v)

    name = f"{dim}-{'history' if cached else 'fresh'}"
    floor = floor_us(0, heads * tokens * (tokens + 2 * cached) * (dim + DIM))
    call = partial(run, ours)
    return timed("paged_prefill_attention", name, call, floor, error, Peer("cuDNN", peer))


def _bound_by_memory(
    ours: Kernels, op: str, moved_bytes: int, run: Callable[..., Tensor], *changed: Tensor
) -> Row:
    """`run(kernels, *changed)` may write to those tensors, and they are checked too."""
    copies = [x.clone() for x in changed]
    results = run(ours, *changed), run(Kernels(CUDA, "reference"), *copies)
    error = checked_error(results, *zip(changed, copies, strict=True))
    call = partial(run, ours, *changed)
    return timed_against_floor(op, str(TOKENS), call, floor_us(moved_bytes), error)


def _rope_cache_write(ours: Kernels) -> Row:
    rows = _prefill([TOKENS]).cache_rows
    q, record, angles = randn(TOKENS, 64, 192), randn(TOKENS, 576), randn(TOKENS, 32).float()
    rotation = Rotation(angles.cos(), angles.sin(), pairs=True)

    def run(kernels: Kernels, q: Tensor, cache: Tensor) -> Tensor:
        latent, key = record.split([512, 64], 1)
        return kernels.bind(rope_cache_write)(q, latent, key, rotation, cache, rows)

    moved = 2 * (q.nbytes // 3 + record.nbytes + angles.nbytes)  # only q's rotated third moves
    return _bound_by_memory(
        ours, "rope_cache_write", moved, run, q, randn(TOKENS // PAGE, PAGE, 576)
    )


def _conv(ours: Kernels) -> Row:
    sequences = _prefill([TOKENS], cached=PAGE)
    x, weight = randn(TOKENS, 3 * 64 * DIM), randn(4, 3 * 64 * DIM).float()

    def run(kernels: Kernels, history: Tensor) -> Tensor:
        return kernels.bind(conv)(x, weight, history, sequences)

    return _bound_by_memory(ours, "conv", 2 * x.nbytes, run, randn(1, 3, x.shape[1]))


def _gated_norm(ours: Kernels) -> Row:
    (x, gate), weight = randn(2, TOKENS, 64, DIM), randn(DIM)

    def run(kernels: Kernels, x: Tensor) -> Tensor:
        return plain(kernels.bind(gated_norm)(x, gate, weight, 1e-5))

    return _bound_by_memory(ours, "gated_norm", 3 * x.nbytes, run, x)


def _hyper_read(ours: Kernels, tokens: int) -> Row:
    """GLM-5.3-Flash's, with the last sublayer's output mixed in. The peer is our Triton form."""
    streams, output, weight = randn(tokens, 4, 4096), randn(tokens, 4096), randn(4096)
    connection = Connection(
        randn(24, 4 * 4096) / 128, randn(24).float(), randn(3).float(), 1e-6, 20
    )

    def bound(kernels: Kernels) -> Callable[..., tuple[Any, Mixing]]:
        op = kernels.bind(hyper_read, dtype=streams.dtype, streams=4, hidden=4096)
        return partial(op, streams.clone(), connection, weight, 1e-5)

    calls = [bound(k) for k in (ours, Kernels(CUDA, "triton"), Kernels(CUDA, "reference"))]
    written = Written(output, calls[2]()[1])
    call, peer, reference = (partial(form, written) for form in calls)
    error, floor = checked_error((call()[0], reference()[0])), floor_us(10 * output.nbytes)
    return timed("hyper_read", str(tokens), call, floor, error, Peer("our Triton", peer))
