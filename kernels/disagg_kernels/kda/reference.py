"""KDA in plain PyTorch."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.conv.reference import conv
from disagg_kernels.kda import L2_EPS, Checkpoints, Decay, Uncommitted
from disagg_kernels.kda.commit import commit
from disagg_kernels.norm.reference import gated_norm

CHUNK = 16


def kda_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    raw_gate: Tensor,
    raw_beta: Tensor,
    decay: Decay,
    cu_seqlens: Tensor,
    lengths: Sequence[int],
    state_cache: Tensor,
    state_indices: Tensor,
    has_initial_state: Tensor,
    out: Tensor,
    checkpoints: Checkpoints | None,
) -> None:
    inputs = [x.transpose(0, 1) for x in _activate(q, k, v, raw_gate, raw_beta, decay)]
    for n, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        stored = state_cache[int(state_indices[n])]
        state = stored if has_initial_state[n] else torch.zeros_like(stored)
        stop = start + int(checkpoints.offsets[n]) if checkpoints else start
        for first, last in pairwise(sorted({*range(start, end, CHUNK), stop, end})):
            output, state = _chunk(state, *(x[:, first:last] for x in inputs))
            out[first:last] = output.transpose(0, 1)
            if checkpoints and last == stop:
                state_cache[int(checkpoints.indices[n])] = state
        stored.copy_(state)


def kda_decode(
    qkv: Tensor,
    raw_gate: Tensor,
    raw_beta: Tensor,
    decay: Decay,
    sequences: Sequences,
    conv_weight: Tensor,
    conv_history: Tensor,
    state_cache: Tensor,
    output_gate: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    out: Tensor,
    silu: bool,
    uncommitted: Uncommitted | None,
) -> None:
    slots = sequences.slots.long()
    state_cache[slots[(sequences.has_state == 0) & (slots >= 0)]] = 0
    if uncommitted:
        for slot, cached in zip(slots.tolist(), sequences.cached, strict=True):
            if slot >= 0:
                commit(uncommitted, state_cache, conv_history, slot, cached)
        committed = conv_history[slots[slots >= 0]]
    mixed = conv(qkv.float(), conv_weight, conv_history, sequences)
    if uncommitted:
        conv_history[slots[slots >= 0]] = committed
    q, k, v = mixed.view(len(qkv), 3, *out.shape[1:]).unbind(1)
    q, k, v, g, beta = _activate(q, k, v, raw_gate, raw_beta, decay)
    states = state_cache[slots]
    out.zero_()
    for step in range(max(sequences.lengths)):
        live = (sequences.starts.diff() > step) & (slots >= 0)
        t = sequences.starts[:-1][live].long() + step
        state = states[live] * g[t, :, None].exp()
        update = beta[t] * (v[t] - (state @ k[t, :, :, None])[..., 0])
        state += update[..., None] * k[t, :, None]
        out[t] = (state @ q[t, :, :, None])[..., 0].to(out.dtype)
        states[live] = state
        if uncommitted:
            uncommitted.updates[slots[live], step] = torch.stack([g[t].exp(), k[t], update], 2)
            uncommitted.inputs[slots[live], step] = qkv[t]
        else:
            state_cache[slots[live]] = state
    gated_norm(out, output_gate, norm_weight, norm_eps, silu)


def _activate(
    q: Tensor, k: Tensor, v: Tensor, raw_gate: Tensor, raw_beta: Tensor, decay: Decay
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Scaled unit q, unit k, v and log decay [T, H, d], and beta [T, H, 1], in fp32."""
    q, k = (x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt() for x in (q.float(), k.float()))
    z, rate = raw_gate.float() + decay.bias, decay.a_log.exp()[:, None]
    if decay.lower_bound is None:
        g = -rate * F.softplus(z)
    else:
        g = decay.lower_bound * torch.sigmoid(rate * z)
    return q * q.shape[-1] ** -0.5, k, v.float(), g, raw_beta.float().sigmoid()[..., None]


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Advance state [H, d, d] over inputs [H, tokens, d]; return the outputs and the new state."""
    total = g.clamp_min(-100).cumsum(1)  # exp(-100) is nothing, and the sum keeps its precision
    # Differences come before the exponential: either side alone can overflow.
    decayed_k = k[:, None] * (total[:, :, None] - total[:, None]).clamp_max(0).exp()
    kk = torch.einsum("hic,hijc->hij", k, decayed_k).tril(-1)
    qk = torch.einsum("hic,hijc->hij", q, decayed_k).tril()
    since_entry = total.exp()
    residual = beta * (v - (k * since_entry) @ state.mT)
    update = torch.linalg.solve_triangular(beta * kk, residual, upper=False, unitriangular=True)
    output = (q * since_entry) @ state.mT + qk @ update
    # A decay just under 1 would round the same way in every chunk; its distance from 1 does not.
    return output, state.addcmul(state, total[:, -1:].expm1()) + update.mT @ decayed_k[:, -1]
