"""KDA prefill on AITER.

AITER's two-kernel Triton form has no state pool and no checkpoints, so
states are gathered and scattered, and a second call resumes the sequences that stop for one.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from aiter.ops.triton.kimi_delta_attn import chunk_kimi_delta_attn
from torch import Tensor

from disagg_kernels.batch import upload
from disagg_kernels.kda import Checkpoints, Decay

DIM, LOWEST_BOUND = 128, -5.0


def obstacle(dtype: torch.dtype, head_dim: int, lower_bound: float | None) -> str | None:
    if lower_bound is None or lower_bound < LOWEST_BOUND:
        return f"it needs the bounded gate, with a bound of at least {LOWEST_BOUND:g}"
    if dtype != torch.bfloat16 or head_dim != DIM:
        return f"it needs bfloat16 and heads of {DIM}"
    return None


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
    inputs = q, k, v, raw_gate, raw_beta
    states = torch.where(has_initial_state.view(-1, 1, 1, 1) != 0, state_cache[state_indices], 0)
    if checkpoints is None:
        out[:], state_cache[state_indices] = _walk(inputs, decay, cu_seqlens, states)
        return

    def advance(runs: list[range]) -> None:
        """Each sequence's state over its run of tokens, which may be empty."""
        moving = [n for n, run in enumerate(runs) if run]
        if moving:
            tokens = np.concatenate([np.arange(runs[n].start, runs[n].stop) for n in moving])
            bounds = np.cumsum([0, *(len(runs[n]) for n in moving)])
            at, starts, which = upload([tokens, bounds, np.array(moving)], q.device)
            out[at], states[which] = _walk([x[at] for x in inputs], decay, starts, states[which])

    offsets = checkpoints.offsets.tolist()  # AITER waits for the device too, to read the lengths
    wholes = [range(end - n, end) for n, end in zip(lengths, accumulate(lengths), strict=True)]
    stops = [offset or length for offset, length in zip(offsets, lengths, strict=True)]
    advance([whole[:stop] for whole, stop in zip(wholes, stops, strict=True)])
    saved = [n for n, offset in enumerate(offsets) if offset]
    state_cache[checkpoints.indices[saved]] = states[saved]
    advance([whole[stop:] for whole, stop in zip(wholes, stops, strict=True)])
    state_cache[state_indices] = states


def _walk(
    inputs: Sequence[Tensor], decay: Decay, starts: Tensor, states: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs, and the last states."""
    q, k, v, raw_gate, raw_beta = (x[None] for x in inputs)
    out, states = chunk_kimi_delta_attn(
        q=q,
        k=k,
        v=v,
        g=raw_gate,
        beta=raw_beta.float(),
        A_log=decay.a_log,
        dt_bias=decay.bias.flatten(),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        safe_gate=True,
        lower_bound=decay.lower_bound,
        state_v_first=True,
        cu_seqlens=starts,
    )
    return out[0], states
