"""Kimi delta attention (KDA): prefill and decode.

For each head, with an fp32 state S[value, key] and unit q and k:

S <- S * exp(g);   S <- S + outer(beta * (v - S k), k);   o = S q / sqrt(d)
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg_kernels.batch import Sequences, upload
from disagg_kernels.conv import check_conv
from disagg_kernels.operation import (
    Form,
    operation,
    require,
    require_dense,
    require_packed_heads,
    require_shape,
)

L2_EPS = 1e-6


class Decay(NamedTuple):
    """Parameters of KDA's forget gate.

    Turns a raw gate into the log decay g. With z = raw + bias, g is
    lower_bound * sigmoid(exp(a_log) * z), or without a bound, -exp(a_log) * softplus(z).
    """

    a_log: Tensor  # [H] fp32
    bias: Tensor  # [H, d] fp32
    lower_bound: float | None


class Checkpoints(NamedTuple):
    """The state snapshots to take inside a step's chunks. All of its layers share them."""

    offsets: Tensor  # [N] int32: after how many of each sequence's tokens, or 0 for none
    indices: Tensor  # [N] int32: to which row of the state cache
    lengths: tuple[int, ...]  # of the sequences
    last_row: int

    @classmethod
    def of(
        cls,
        offsets: Sequence[int],
        indices: Sequence[int],
        lengths: Sequence[int],
        device: torch.device,
    ) -> "Checkpoints":
        require(len(offsets) == len(indices) == len(lengths), "give one checkpoint a sequence")
        for offset, index, length in zip(offsets, indices, lengths, strict=True):
            require(0 <= offset <= length, f"checkpoint offset {offset} is outside {length} tokens")
            require(offset == 0 or index >= 0, f"checkpoint row {index} does not exist")
        written = [index for offset, index in zip(offsets, indices, strict=True) if offset]
        require(len(set(written)) == len(written), "two checkpoints have the same row")
        at, rows = upload([np.array(offsets), np.array(indices)], device)
        return cls(at, rows, tuple(lengths), max(written, default=0))


class Uncommitted(NamedTuple):
    """Each slot's tokens of its last step, up to Q, which its state and history do not hold yet."""

    accepted: Tensor  # [slots] int32: how many of them count
    updates: Tensor  # [slots, Q, H, 3, d] fp32: the a, b and c of S <- S * a + outer(c, b)
    inputs: Tensor  # [slots, Q, 3 * H * d] of the convolution


@operation(hopper="hopper", aiter="aiter", triton="triton_prefill")
def kda_prefill(
    form: Form,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    raw_gate: Tensor,
    raw_beta: Tensor,
    decay: Decay,
    *,
    cu_seqlens: Tensor,
    lengths: Sequence[int],
    state_cache: Tensor,
    state_indices: Tensor,
    has_initial_state: Tensor,
    out: Tensor,
    checkpoints: Checkpoints | None = None,
) -> Tensor:
    """Run N packed sequences into `out`. q, k, v and raw_gate are [T, H, d], raw_beta is [T, H].

    `lengths` is the host's copy of the differences of cu_seqlens [N + 1]. Sequence n reads and
    writes state_cache[state_indices[n]]. `checkpoints` go to rows that it does not otherwise use.
    """
    tokens, heads, dim = q.shape
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        require_packed_heads(name, tensor, tokens, heads, dim)
    require(q.stride(0) == k.stride(0) == v.stride(0), "q, k and v must have one token stride")
    require(sum(lengths) == tokens and min(lengths) > 0, "lengths must be positive and sum to T")
    require_dense("cu_seqlens", cu_seqlens, len(lengths) + 1)
    require_dense("state_indices", state_indices, len(lengths))
    require_dense("has_initial_state", has_initial_state, len(lengths))
    _check_shared(raw_gate, raw_beta, decay, state_cache, out, tokens)
    require({x.dtype for x in (k, v, raw_gate, raw_beta, out)} == {q.dtype}, "dtypes must agree")
    integers = cu_seqlens, state_indices, has_initial_state
    require(all(x.dtype == torch.int32 for x in integers), "indices and flags must be int32")
    if checkpoints:
        require(checkpoints.lengths == tuple(lengths), "the checkpoints are other sequences'")
        require(checkpoints.last_row < len(state_cache), "a checkpoint's row does not exist")
    form(
        q, k, v, raw_gate, raw_beta, decay, cu_seqlens, lengths,
        state_cache, state_indices, has_initial_state, out, checkpoints,
    )  # fmt: skip
    return out


@operation(hopper="hopper_decode", triton="triton_decode")
def kda_decode(
    form: Form,
    qkv: Tensor,
    raw_gate: Tensor,
    raw_beta: Tensor,
    decay: Decay,
    sequences: Sequences,
    silu: bool = False,
    /,
    *,
    conv_weight: Tensor,
    conv_history: Tensor,
    state_cache: Tensor,
    output_gate: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    out: Tensor,
    uncommitted: Uncommitted | None = None,
) -> Tensor:
    """Convolution, token-by-token recurrence and gated norm of qkv [T, 3 * H * d], into `out`.

    History and state advance by every token. With `uncommitted`, they advance by its accepted
    tokens instead, and these take their place. The output gate is a sigmoid, unless it is `silu`.
    """
    check_conv(qkv, conv_weight, conv_history, sequences)
    _check_shared(raw_gate, raw_beta, decay, state_cache, out, len(qkv))
    require_shape("qkv", qkv, len(qkv), 3 * decay.bias.numel())
    require_packed_heads("output_gate", output_gate, *out.shape)
    require_dense("norm_weight", norm_weight, out.shape[-1])
    if uncommitted:
        (slots, room, *_), (heads, dim) = uncommitted.updates.shape, decay.bias.shape
        require_dense("updates", uncommitted.updates, slots, room, heads, 3, dim)
        require_dense("inputs", uncommitted.inputs, slots, room, qkv.shape[1])
        require(max(sequences.lengths) <= room, f"only {room} tokens can be left uncommitted")
    form(
        qkv, raw_gate, raw_beta, decay, sequences, conv_weight, conv_history, state_cache,
        output_gate, norm_weight, norm_eps, out, silu, uncommitted,
    )  # fmt: skip
    return out


def _check_shared(
    raw_gate: Tensor, raw_beta: Tensor, decay: Decay, state_cache: Tensor, out: Tensor, tokens: int
) -> None:
    heads, dim = decay.bias.shape
    require_packed_heads("raw_gate", raw_gate, tokens, heads, dim)
    require_shape("raw_beta", raw_beta, tokens, heads)
    require_dense("a_log", decay.a_log, heads)
    require_dense("bias", decay.bias, heads, dim)
    require_dense("out", out, tokens, heads, dim)
    require_dense("state_cache", state_cache, len(state_cache), heads, dim, dim)
    exact = state_cache, decay.a_log, decay.bias
    require(all(x.dtype == torch.float32 for x in exact), "state and decay must be float32")
    require(decay.lower_bound is None or decay.lower_bound < 0, "lower_bound must be negative")
