"""Probes of a KDA layer's operations."""

import torch
from torch import Tensor

from disagg_kernels.checks.draw import Draw
from disagg_kernels.kda import Checkpoints, Decay, Uncommitted
from disagg_kernels.operation import Form
from disagg_kernels.rounding import Activations

EPS = 1e-5


def conv(run: Form, draw: Draw, channels: int, taps: int) -> list[Tensor]:
    paged = draw.prefilling()
    x, history = draw.columns(paged.tokens, channels), draw.normal(paged.slots, taps - 1, channels)
    # The fresh prompt's ring may be partly unused, and then holds anything.
    return [run(x, draw.fp32(taps, channels), history, paged.sequences), history[:2]]


def gated_norm(
    run: Form,
    draw: Draw,
    heads: int,
    head_dim: int,
    rounding: int | None = None,
    silu: bool = False,
) -> list[Activations]:
    x, gate = draw.normal(draw.tokens, heads, head_dim), draw.columns(draw.tokens, heads, head_dim)
    return [run(x, gate, draw.normal(head_dim), EPS, rounding, silu)]


def kda_prefill(
    run: Form, draw: Draw, heads: int, head_dim: int, lower_bound: float | None
) -> list[Tensor]:
    paged = draw.prefilling()
    tokens, sequences = paged.tokens, paged.sequences
    q, k, v = draw.normal(tokens, 3, heads, head_dim).unbind(1)
    gate, beta = draw.normal(tokens, heads, head_dim), draw.columns(tokens, heads)
    states = draw.fp32(paged.slots, heads, head_dim, head_dim)
    states[0] = states[2] = torch.nan  # the checkpoint's row, and the fresh prompt's
    checkpoints = Checkpoints.of([draw.tokens * 2 // 3, 0], [0, 0], sequences.lengths, q.device)
    out = run(
        q, k, v, gate, beta, _decay(draw, heads, head_dim, lower_bound),
        cu_seqlens=sequences.starts, lengths=sequences.lengths, state_cache=states,
        state_indices=sequences.slots, has_initial_state=sequences.has_state,
        out=torch.full_like(gate, torch.nan), checkpoints=checkpoints,
    )  # fmt: skip
    return [*out.split(sequences.lengths), *states]


def kda_decode(
    run: Form,
    draw: Draw,
    heads: int,
    head_dim: int,
    taps: int,
    lower_bound: float | None,
    silu: bool = False,
    defers: bool = False,
) -> list[Tensor]:
    paged, channels = draw.decoding(), 3 * heads * head_dim
    tokens, history = paged.tokens, draw.normal(paged.slots, taps - 1, channels)
    states = draw.fp32(paged.slots, heads, head_dim, head_dim)
    gate, beta = draw.normal(tokens, heads, head_dim), draw.columns(tokens, heads)
    left = Uncommitted(
        draw.integers(1, 2, paged.slots),
        draw.uniform(0, 1, paged.slots, 2, heads, 3, head_dim),
        draw.normal(paged.slots, 2, channels),
    )
    out = run(
        draw.columns(tokens, channels), gate, beta, _decay(draw, heads, head_dim, lower_bound),
        paged.sequences, silu, conv_weight=draw.fp32(taps, channels), conv_history=history,
        state_cache=states, output_gate=draw.columns(tokens, heads, head_dim),
        norm_weight=draw.normal(head_dim), norm_eps=EPS, out=torch.full_like(gate, torch.nan),
        uncommitted=left if defers else None,
    )  # fmt: skip
    decays, keys, values = left.updates[1:, 0].unbind(2)
    updates = keys[..., None] * values[..., None, :]  # backends scale the two differently
    return [out[paged.live], states, history, decays, updates, left.inputs]


def _decay(draw: Draw, heads: int, head_dim: int, lower_bound: float | None) -> Decay:
    """Channels remember from one token to thousands."""
    return Decay(draw.fp32(heads) / 4, draw.uniform(-10, 0, heads, head_dim), lower_bound)
