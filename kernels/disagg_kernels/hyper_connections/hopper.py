"""Launches the fused hyper-connection read of hopper_read.cuh."""

from functools import cache

import torch
from torch import Tensor

from disagg_kernels.cuda_program import CudaProgram, addresses, aligned, refuse_if, struct
from disagg_kernels.hyper_connections import Connection, Mixing, Written
from disagg_kernels.operation import require
from disagg_kernels.rounding import Activations, Rounded

STREAMS, CLUSTER, MOST_HIDDEN = 4, 8, 4096

Arguments = struct(
    pointers="streams output old_write old_carry projection norm_weight base scale x write carry "
    "values scales",
    ints="tokens rounds scales_stride",
    floats="eps norm_eps",
)


def obstacle(dtype: torch.dtype, streams: int, hidden: int) -> str | None:
    if dtype != torch.bfloat16 or streams != STREAMS or hidden % 256 or hidden > MOST_HIDDEN:
        return (
            f"it needs bfloat16 and {STREAMS} streams, a multiple of 256 up to {MOST_HIDDEN} wide"
        )
    return None


def hyper_read(
    streams: Tensor,
    connection: Connection,
    norm_weight: Tensor,
    norm_eps: float,
    written: Written | None,
    rounding: int | None = None,
) -> tuple[Activations, Mixing]:
    tokens, count, hidden = streams.shape
    refuse_if(obstacle(streams.dtype, count, hidden))
    projection, base, scale, eps, rounds = connection
    old = (written.output, *written.mixing) if written else ()
    require(aligned(streams, projection, norm_weight, *old), "every row must start on 16 bytes")
    x, program = streams.new_empty(tokens, hidden), _program(hidden)
    mixing = Mixing(base.new_empty(tokens, count), base.new_empty(tokens, count, count))
    both = (
        Rounded.empty(x, hidden, 128, keep=True) if rounding == 128 and hidden % 1024 == 0 else None
    )
    arguments = Arguments(
        *addresses(streams, *(old or [None] * 3), projection, norm_weight, base, scale, x, *mixing),
        *addresses(*((both.values, both.scales) if both else (None, None))),
        tokens, rounds, both.scales.stride(1) if both else 0, eps, norm_eps,
    )  # fmt: skip
    clusters = min(-(-tokens // CLUSTER), program.resident_clusters(x.device))
    program.launch(x.device, (max(clusters, 1) * CLUSTER, 1, 1), arguments)
    return both or x, mixing


@cache
def _program(hidden: int) -> CudaProgram:
    sources, constants = ("hyper_connections/hopper_read.cuh",), (("CLUSTER", CLUSTER),)
    return CudaProgram("hyper_read", sources, hidden // CLUSTER, 132 << 10, constants)
