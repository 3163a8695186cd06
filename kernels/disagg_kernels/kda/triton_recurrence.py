"""KDA's recurrence over chunks, in Triton.

The walk over chunks. Rows of the state are independent, and stay in registers:

    update = u^T - S w^T      o^T = S qg^T + update qk^T      S <- S * decay + update kg

`summarise` and `walk` are the two passes of triton_scan.py; `walk` alone is the single pass.
"""

import triton
import triton.language as tl

from disagg_kernels.kda.triton_chunks import CHUNK, chunk_bounds, first_chunk, sequence_bounds
from disagg_kernels.triton_common import dot, load_tile, store_tile


@triton.jit
def _load(ptr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.load(ptr + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def _advance(state, ut, w_ptr, kg_ptr, decay_ptr, here):
    """The state after chunk `here`, and the chunk's update."""
    BLOCK_D: tl.constexpr = state.shape[1]
    w = _load(w_ptr + here * CHUNK * BLOCK_D, CHUNK, BLOCK_D)
    kg = _load(kg_ptr + here * CHUNK * BLOCK_D, CHUNK, BLOCK_D)
    decay = tl.load(decay_ptr + here * BLOCK_D + tl.arange(0, BLOCK_D))
    update = (ut - dot(state.to(w.dtype), tl.trans(w))).to(w.dtype)
    return dot(update, kg, state * decay[None, :]), update


@triton.jit(do_not_specialize=["group_chunks", "groups"])
def summarise(
    w_ptr, kg_ptr, ut_ptr, decay_ptr, starts_ptr, offsets_ptr, state_ptr, slots_ptr,
    has_state_ptr, maps_ptr, group_chunks, groups,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = 2 * BLOCK_D // BLOCK_V
    head, group, sequence = tl.program_id(0) // TILES, tl.program_id(1), tl.program_id(2)
    top = tl.program_id(0) % TILES * BLOCK_V
    start, _, _, chunks = sequence_bounds(starts_ptr, offsets_ptr, sequence)
    if (group + 1) * group_chunks >= chunks:
        return
    rows, lanes = top + tl.arange(0, BLOCK_V), tl.arange(0, BLOCK_D)
    slot = tl.load(slots_ptr + sequence).to(tl.int64)
    stored = (rows % BLOCK_D < DIM) & (group == 0) & (tl.load(has_state_ptr + sequence) != 0)
    state_ptrs = state_ptr + ((slot * HEADS + head) * DIM + rows % BLOCK_D) * DIM
    state = load_tile(state_ptrs, stored, DIM, BLOCK_D)
    state += ((rows[:, None] - BLOCK_D == lanes[None, :]) & (group > 0)).to(tl.float32)
    base = first_chunk(start, sequence).to(tl.int64) + group * group_chunks
    for chunk in range(tl.where((group == 0) & (top >= BLOCK_D), 0, group_chunks)):
        here = (base + chunk) * HEADS + head
        ut = load_tile(ut_ptr + (here * BLOCK_D + rows) * CHUNK, rows < BLOCK_D, CHUNK, CHUNK)
        state, _update = _advance(state, ut, w_ptr, kg_ptr, decay_ptr, here)
    entry = ((sequence * groups + group) * HEADS + head).to(tl.int64)
    tl.store(maps_ptr + (entry * 2 * BLOCK_D + rows[:, None]) * BLOCK_D + lanes[None, :], state)


@triton.jit(do_not_specialize=["group_chunks", "groups"])
def walk(
    qg_ptr, w_ptr, kg_ptr, ut_ptr, qk_ptr, decay_ptr, starts_ptr, offsets_ptr, state_ptr,
    slots_ptr, has_state_ptr, maps_ptr, checkpoint_rows_ptr, out_ptr,
    group_chunks, groups,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = BLOCK_D // BLOCK_V
    OPERAND: tl.constexpr = w_ptr.dtype.element_ty
    head, group, sequence = tl.program_id(0) // TILES, tl.program_id(1), tl.program_id(2)
    top = tl.program_id(0) % TILES * BLOCK_V
    start, length, offset, chunks = sequence_bounds(starts_ptr, offsets_ptr, sequence)
    if group * group_chunks >= chunks:
        return
    rows = top + tl.arange(0, BLOCK_V)
    inside, in_head = rows < DIM, (head * DIM + rows) * DIM
    state_ptrs = (
        state_ptr + tl.load(slots_ptr + sequence).to(tl.int64) * HEADS * DIM * DIM + in_head
    )
    if chunks <= group_chunks:
        state = load_tile(
            state_ptrs, inside & (tl.load(has_state_ptr + sequence) != 0), DIM, BLOCK_D
        )
    else:
        map_ptr = maps_ptr + (sequence * groups * HEADS + head).to(tl.int64) * 2 * BLOCK_D * BLOCK_D
        entry = tl.where(group == 0, BLOCK_D, (group - 1) * HEADS * 2 * BLOCK_D)
        state = _load(map_ptr + (entry + top) * BLOCK_D, BLOCK_V, BLOCK_D)

    base = first_chunk(start, sequence).to(tl.int64)
    for chunk in range(group * group_chunks, tl.minimum((group + 1) * group_chunks, chunks)):
        here = (base + chunk) * HEADS + head
        qg = _load(qg_ptr + here * CHUNK * BLOCK_D, CHUNK, BLOCK_D)
        qk = _load(qk_ptr + here * CHUNK * CHUNK, CHUNK, CHUNK)
        ut = _load(ut_ptr + (here * BLOCK_D + top) * CHUNK, BLOCK_V, CHUNK)
        output = dot(state.to(OPERAND), tl.trans(qg))
        state, update = _advance(state, ut, w_ptr, kg_ptr, decay_ptr, here)
        output = dot(update, tl.trans(qk), output)

        first, end = chunk_bounds(chunk, length, offset)
        tokens = first + tl.arange(0, CHUNK)
        out_ptrs = out_ptr + ((start + tokens).to(tl.int64) * HEADS + head) * DIM
        tl.store(out_ptrs[None, :] + rows[:, None], output, inside[:, None] & (tokens < end))
        if offsets_ptr is not None:
            if end == offset:
                row = tl.load(checkpoint_rows_ptr + sequence).to(tl.int64)
                store_tile(state_ptr + row * HEADS * DIM * DIM + in_head, state, inside, DIM)
    if (group + 1) * group_chunks >= chunks:
        store_tile(state_ptrs, state, inside, DIM)
