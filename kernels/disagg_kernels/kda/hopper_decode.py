"""Launches the KDA step of hopper_decode.cuh."""

from functools import cache

import torch
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.cuda_program import CudaProgram, addresses, refuse_if, struct
from disagg_kernels.kda import Decay, Uncommitted
from disagg_kernels.operation import require

DIM, THREADS = 128, 256
FEW_BLOCKS = 128  # each of so few has a multiprocessor to itself

Arguments = struct(
    pointers="qkv gate beta output_gate norm a_log bias conv starts slots has_state positions "
    "history out states accepted updates inputs",
    int64s="qkv_stride gate_stride beta_stride output_gate_stride",
    ints="silu room",
    floats="lower_bound eps",
)


def obstacle(dtype: torch.dtype, head_dim: int) -> str | None:
    if dtype != torch.bfloat16 or head_dim != DIM:
        return f"it needs bfloat16 and heads of {DIM}"
    return None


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
    (heads, dim), by_token = decay.bias.shape, (qkv, raw_gate, raw_beta, output_gate)
    for x in (*by_token, norm_weight, conv_history, out):
        refuse_if(obstacle(x.dtype, dim))
    require(conv_weight.dtype == torch.float32, "conv_weight must be float32")
    tensors = (
        *by_token, norm_weight, decay.a_log, decay.bias, conv_weight, sequences.starts,
        sequences.slots, sequences.has_state, sequences.positions, conv_history, out, state_cache,
        *(uncommitted or (None,) * 3),
    )  # fmt: skip
    strides = (x.stride(0) for x in by_token)
    room = uncommitted.inputs.shape[1] if uncommitted else 0
    bound = decay.lower_bound
    arguments = Arguments(*addresses(*tensors), *strides, silu, room, bound or 0, norm_eps)
    programs = _programs(qkv.device, heads, len(conv_weight), bound is not None, bool(room))
    few = heads * len(sequences) <= FEW_BLOCKS
    programs[few].launch(qkv.device, (heads, len(sequences), 1), arguments)


@cache
def _programs(
    device: torch.device, heads: int, taps: int, bounded: bool, defers: bool
) -> list[CudaProgram]:
    """For many blocks and for few. Both are compiled at once, since the batch chooses."""
    constants = ("HEADS", heads), ("TAPS", taps), ("BOUNDED_GATE", bounded), ("DEFERS", defers)
    programs = []
    for threads in (THREADS, 2 * THREADS):
        sources = ("kda/hopper_decode.cuh",)
        programs.append(CudaProgram("kda_decode", sources, threads, 70 << 10, constants))
        programs[-1].load(device)
    return programs
