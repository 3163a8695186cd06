"""Launches the fused KDA prefill kernel of hopper_kernel.cuh."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import product

import torch
from torch import Tensor

from disagg_kernels.cuda_program import CudaProgram, addresses, aligned, refuse_if, struct
from disagg_kernels.kda import Checkpoints, Decay
from disagg_kernels.kda.triton_scan import new_maps, scan
from disagg_kernels.operation import require
from disagg_kernels.triton_common import multiprocessors

DIM, CHUNK = 128, 32
LOWEST_BOUND = -10.0  # the kernel's floor on one token's log decay
# In chunks' time: starting a block, and the scan's step from one group to the next.
BLOCK_COST, SCAN_COST = 4, 3
CLUSTER_COST = 0.7  # of a chunk, when two blocks share a walk

Arguments = struct(
    pointers="q k v gate beta a_log bias starts slots has_state checkpoint_offsets "
    "checkpoint_rows states maps out",
    int64s="qkv_stride gate_stride beta_stride",
    ints="heads groups group_chunks second_pass",
    floats="lower_bound",
)


def obstacle(dtype: torch.dtype, head_dim: int, lower_bound: float | None) -> str | None:
    if dtype != torch.bfloat16 or head_dim != DIM:
        return f"it needs bfloat16 and heads of {DIM}"
    if lower_bound is not None and lower_bound < LOWEST_BOUND:
        return f"it needs a gate bound of at least {LOWEST_BOUND:g}"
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
    tokens, heads, dim = q.shape
    refuse_if(obstacle(q.dtype, dim, decay.lower_bound))
    require(aligned(q, k, v, raw_gate, out), "every token must start on 16 bytes")
    offsets, checkpoint_rows = checkpoints[:2] if checkpoints else (None, None)
    longest = -(-max(lengths) // CHUNK) + (checkpoints is not None)
    walks = -(-heads * tokens // max(lengths))
    groups, cluster = _division(longest, walks, multiprocessors(q.device))
    group_chunks = -(-longest // groups)
    maps = new_maps(state_cache, len(lengths), groups, DIM)
    tensors = (
        q, k, v, raw_gate, raw_beta, decay.a_log, decay.bias, cu_seqlens, state_indices,
        has_initial_state, offsets, checkpoint_rows, state_cache, maps, out,
    )  # fmt: skip
    arguments = Arguments(
        *addresses(*tensors), q.stride(0), raw_gate.stride(0), raw_beta.stride(0),
        heads, groups, group_chunks, False, decay.lower_bound or 0,
    )  # fmt: skip
    programs = _programs(q.device, decay.lower_bound is not None)
    if groups > 1:
        programs[1].launch(q.device, (2 * heads, groups - 1, len(lengths)), arguments)
        scan(maps, cu_seqlens, offsets, CHUNK, group_chunks)
        arguments.second_pass = True
    grid = heads * cluster, max(groups - 1, 1), len(lengths)
    programs[cluster].launch(q.device, grid, arguments)


@cache
def _programs(device: torch.device, bounded: bool) -> dict[int, CudaProgram]:
    """By the size of a cluster. Both are compiled at once, since the batch chooses between them."""
    parts = "layout", "prologue", "recurrence", "kernel"
    sources, programs = tuple(f"kda/hopper_{part}.cuh" for part in parts), {}
    for cluster in (1, 2):
        constants = ("BOUNDED_GATE", bounded), ("CLUSTER", cluster)
        programs[cluster] = CudaProgram("kda_prefill", sources, 512, 214 << 10, constants)
        programs[cluster].load(device)
    return programs


@lru_cache(1024)
def _division(chunks: int, walks: int, processors: int) -> tuple[int, int]:
    """The groups of a walk, and the blocks of a cluster in its last pass, that end soonest."""

    def cost(division: tuple[int, int]) -> float:
        groups, cluster = division

        def of_pass(blocks: int, share: float) -> float:
            return -(-blocks * walks // processors) * (chunks / groups * share + BLOCK_COST)

        # The first pass has one block for the first group, and none for the last.
        first = of_pass(2 * groups - 3, 1) + SCAN_COST * (groups - 1) if groups > 1 else 0
        return first + of_pass(max(groups - 1, 1) * cluster, CLUSTER_COST if cluster > 1 else 1)

    return (1, 1) if 2 * walks > processors else min(product(range(1, 17), (1, 2)), key=cost)
