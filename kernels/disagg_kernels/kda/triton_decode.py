"""KDA decode in Triton, one program a (request, head). The state is read and written once."""

import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.conv.triton import advance_history, conv_at
from disagg_kernels.kda import Decay, Uncommitted
from disagg_kernels.kda.triton_inputs import log_decay, unit
from disagg_kernels.norm.triton import opened
from disagg_kernels.triton_common import load_tile, next_power_of_2, sigmoid, store_tile


@triton.jit
def _convolved(at, PART: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr):
    """One token's q, k or v."""
    x_ptrs, history_ptrs, weight_ptrs, index, live, cached, x_stride = at
    shift = PART * WIDTH
    return conv_at(
        x_ptrs + shift, history_ptrs + shift, weight_ptrs + shift, index, live, cached, x_stride,
        3 * WIDTH, TAPS,
    )  # fmt: skip


@triton.jit
def _advance_history(x_ptrs, history_ptrs, live, count, cached, x_stride, WIDTH, TAPS):
    for part in tl.static_range(3):
        advance_history(
            x_ptrs[None, :] + part * WIDTH, history_ptrs[None, :] + part * WIDTH, live[None, :],
            count, cached, x_stride, 3 * WIDTH, TAPS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["silu", "room"])
def _decode(
    qkv_ptr, gate_ptr, beta_ptr, a_log_ptr, bias_ptr, conv_ptr, history_ptr, state_ptr,
    output_gate_ptr, norm_ptr, out_ptr, starts_ptr, slots_ptr, positions_ptr,
    accepted_ptr, updates_ptr, inputs_ptr, room,
    qkv_stride, gate_stride, beta_stride, output_gate_stride, eps, silu,
    HEADS: tl.constexpr, DIM: tl.constexpr, TAPS: tl.constexpr, LOWER_BOUND: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = HEADS * DIM
    head, sequence = tl.program_id(0), tl.program_id(1)
    start = tl.load(starts_ptr + sequence).to(tl.int64)
    length = tl.load(starts_ptr + sequence + 1) - start
    slot = tl.load(slots_ptr + sequence).to(tl.int64)
    cached = tl.load(positions_ptr + start)

    lanes = tl.arange(0, BLOCK_D)
    inside = lanes < DIM
    live = inside & (slot >= 0)
    channels = head * DIM + lanes
    state_ptrs = state_ptr + (slot * WIDTH + channels) * DIM
    state = load_tile(state_ptrs, live & (cached > 0), DIM, BLOCK_D)  # [value, key]
    x_ptrs = qkv_ptr + start * qkv_stride + channels
    history_ptrs = history_ptr + slot * (TAPS - 1) * 3 * WIDTH + channels
    rate = tl.exp(tl.load(a_log_ptr + head))
    bias = tl.load(bias_ptr + channels, inside, other=0.0)
    norm = tl.load(norm_ptr + lanes, inside, other=0.0).to(tl.float32)

    if accepted_ptr is not None:
        accepted = tl.load(accepted_ptr + slot, slot >= 0, other=0)
        update_ptrs = updates_ptr + (slot * room * HEADS + head) * 3 * DIM + lanes
        input_ptrs = inputs_ptr + slot * room * 3 * WIDTH + channels
        for earlier in range(accepted):
            ptrs = update_ptrs + earlier * 3 * WIDTH
            state *= tl.load(ptrs, inside, other=0.0)[None, :]
            key = tl.load(ptrs + DIM, inside, other=0.0)
            state += tl.load(ptrs + 2 * DIM, inside, other=0.0)[:, None] * key[None, :]
        store_tile(state_ptrs, state, live, DIM)
        _advance_history(
            input_ptrs, history_ptrs, live, accepted, cached - accepted, 3 * WIDTH, WIDTH, TAPS
        )
        tl.debug_barrier()

    for index in range(length):
        at = x_ptrs, history_ptrs, conv_ptr + channels, index, live, cached, qkv_stride
        q = unit(_convolved(at, 0, WIDTH, TAPS)) * DIM**-0.5
        k = unit(_convolved(at, 1, WIDTH, TAPS))
        v = _convolved(at, 2, WIDTH, TAPS)
        token = start + index
        z = tl.load(gate_ptr + token * gate_stride + channels, inside, other=0.0) + bias
        beta = sigmoid(tl.load(beta_ptr + token * beta_stride + head).to(tl.float32))
        gate = tl.load(output_gate_ptr + token * output_gate_stride + channels, inside, other=0.0)

        decay = tl.exp(log_decay(z, rate, LOWER_BOUND))
        state *= decay[None, :]
        update = beta * (v - tl.sum(state * k[None, :], 1))
        state += update[:, None] * k[None, :]
        if accepted_ptr is not None:
            for part in tl.static_range(3):
                given = tl.load(x_ptrs + index * qkv_stride + part * WIDTH, live)
                tl.store(input_ptrs + (index * 3 + part) * WIDTH, given, live)
                vector = (decay, k, update)[part]
                tl.store(update_ptrs + index * 3 * WIDTH + part * DIM, vector, live)
        o = tl.sum(state * q[None, :], 1)
        o *= tl.rsqrt(tl.sum(o * o) / DIM + eps) * norm * opened(gate.to(tl.float32), silu)
        tl.store(out_ptr + token * WIDTH + channels, o, inside)

    if accepted_ptr is None:
        store_tile(state_ptrs, state, live, DIM)
        _advance_history(x_ptrs, history_ptrs, live, length, cached, qkv_stride, WIDTH, TAPS)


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
    heads, dim = decay.bias.shape
    earlier = (*uncommitted, uncommitted.inputs.shape[1]) if uncommitted else (None,) * 4
    _decode[(heads, len(sequences))](
        qkv, raw_gate, raw_beta, decay.a_log, decay.bias, conv_weight, conv_history, state_cache,
        output_gate, norm_weight, out, sequences.starts, sequences.slots, sequences.positions,
        *earlier, qkv.stride(0), raw_gate.stride(0), raw_beta.stride(0),
        output_gate.stride(0), norm_eps, int(silu),
        heads, dim, len(conv_weight), decay.lower_bound, next_power_of_2(dim),
    )  # fmt: skip
