"""Launches KDA prefill: the prologue, then one pass over the chunks, or two over groups of them."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from disagg_kernels.kda import Checkpoints, Decay
from disagg_kernels.kda.triton_chunks import CHUNK, workspace_chunks
from disagg_kernels.kda.triton_prologue import prologue
from disagg_kernels.kda.triton_recurrence import summarise, walk
from disagg_kernels.kda.triton_scan import new_maps, scan
from disagg_kernels.targets import target_of
from disagg_kernels.triton_common import cdiv, dot_width, multiprocessors

MIN_GROUPS = 4  # two passes do three times the work, so fewer groups gain nothing
MIN_GROUP_CHUNKS = 4
# Narrower heads are padded. With tiles 16 or 32 wide, Triton 3.6's code for an H100 gave wrong
# results or faulted, where its interpreter was right.
LEAST_WIDTH = 128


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
    count, chunk, block_d = len(lengths), CHUNK.value, max(LEAST_WIDTH, dot_width(dim))
    offsets, checkpoint_rows = checkpoints[:2] if checkpoints else (None, None)
    places = workspace_chunks(tokens, count) * heads
    # fp16, not bf16: when keys repeat, a chunk's 64 updates cancel and need the three extra bits.
    wide = q.dtype == torch.float32
    qg, w, kg, ut = q.new_empty(4, places, chunk * block_d, dtype=q.dtype if wide else torch.half)
    qk = w.new_empty(places, chunk * chunk)
    chunk_decay = q.new_empty(places, block_d, dtype=torch.float32)
    prologue[(places,)](
        q, k, v, raw_gate, raw_beta, decay.a_log, decay.bias, cu_seqlens, offsets,
        qg, w, kg, ut, qk, chunk_decay, q.stride(0), raw_gate.stride(0), raw_beta.stride(0), count,
        heads, dim, decay.lower_bound, block_d,
    )  # fmt: skip

    block_v, stages = _tiling(q.device, wide)
    programs = heads * block_d // block_v
    longest = cdiv(max(lengths), chunk) + (checkpoints is not None)
    # A group should be one multiprocessor's share of all the work.
    share = cdiv(tokens * programs, chunk * multiprocessors(q.device))
    groups = longest // max(share, MIN_GROUP_CHUNKS)
    groups = groups if groups >= MIN_GROUPS else 1
    maps = new_maps(state_cache, count, groups, block_d)
    state = state_cache, state_indices, has_initial_state
    group_chunks = cdiv(longest, groups)
    shape = group_chunks, groups, heads, dim, block_v, block_d
    if groups > 1:
        summarise[(2 * programs, groups - 1, count)](
            w, kg, ut, chunk_decay, cu_seqlens, offsets, *state, maps, *shape, num_stages=stages
        )
        scan(maps, cu_seqlens, offsets, chunk, group_chunks, exact=wide)
    walk[(programs, groups, count)](
        qg, w, kg, ut, qk, chunk_decay, cu_seqlens, offsets, *state, maps,
        checkpoint_rows, out, *shape, num_stages=stages,
    )  # fmt: skip


@cache
def _tiling(device: torch.device, wide: bool) -> tuple[int, int]:
    """BLOCK_V and stages."""
    if wide:
        return 64 if device.type == "cpu" else 16, 1  # the interpreter pays for each program
    return 64, 3 if target_of(device).large_tiles else 1
