"""Host cache operations in Triton. One program owns each request's directory."""

import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.host_cache import OLDEST, Directory, Placement
from disagg_kernels.indexer import Selection
from disagg_kernels.triton_common import cdiv, next_power_of_2

FETCHED_ROWS = 8  # by one program


@triton.jit
def _oldest(ages, count, AGE_BITS: tl.constexpr):
    """Marks `count` places: the oldest, and of equals the first."""
    least = 0
    for bit in tl.static_range(AGE_BITS - 1, -1, -1):
        enough = tl.sum((ages >= least + (1 << bit)).to(tl.int32)) >= count
        least += enough.to(tl.int32) << bit
    older, tied = ages > least, ages == least
    return older | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= count - tl.sum(older.to(tl.int32))))


@triton.jit
def _place(
    rows_ptr, counts_ptr, starts_ptr, slots_ptr, written_ptr, tags_ptr, ages_ptr, hints_ptr,
    victims_ptr, placed_ptr, missing_ptr, totals_ptr, rows_stride,
    WIDTH: tl.constexpr, PLACES: tl.constexpr, HINTS: tl.constexpr, AGE_BITS: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    OLDEST: tl.constexpr = (1 << AGE_BITS) - 1
    sequence = tl.program_id(0)
    start, end = tl.load(starts_ptr + sequence), tl.load(starts_ptr + sequence + 1)
    slot = tl.load(slots_ptr + sequence).to(tl.int64)
    tags_ptr += slot * PLACES
    ages_ptr += slot * PLACES
    hints_ptr += slot * HINTS
    victims_ptr += sequence * WIDTH
    entries, every = tl.arange(0, BLOCK_W), tl.arange(0, BLOCK_P)
    own = (every < PLACES) & (slot >= 0)

    tags = tl.load(tags_ptr + every, own, other=-1)
    aged = tl.minimum(tl.load(ages_ptr + every, own, other=0).to(tl.int32) + 1, OLDEST)
    for token in range(start, end):
        tags = tl.where(tags == tl.load(written_ptr + token), -1, tags)
    tl.debug_barrier()
    tl.store(tags_ptr + every, tags, own)
    tl.store(ages_ptr + every, tl.where(tags < 0, OLDEST, aged), own)

    for token in range(start, end):
        tl.debug_barrier()
        listed = (entries < tl.load(counts_ptr + token)) & (slot >= 0)
        rows = tl.load(rows_ptr + token * rows_stride + entries, listed, other=-1)
        valid = rows >= 0
        places = tl.load(hints_ptr + rows % HINTS, valid, other=0).to(tl.int32)
        absent = valid & (tl.load(tags_ptr + places, valid, other=-1) != rows)
        tl.store(ages_ptr + places, 0, valid & ~absent)
        # Through memory, since a value that is used in two layouts may be loaded twice, and the
        # second time could be after the directory has changed.
        out = token * WIDTH + entries
        tl.store(placed_ptr + out, tl.where(valid, slot * PLACES + places, -1), entries < WIDTH)
        tl.store(missing_ptr + out, tl.where(absent, rows, -1), entries < WIDTH)
        misses = tl.sum(absent.to(tl.int32))
        tl.atomic_add(totals_ptr, tl.sum(valid.to(tl.int64)) - misses, sem="relaxed")
        tl.atomic_add(totals_ptr + 1, misses.to(tl.int64), sem="relaxed")

        tl.debug_barrier()
        taken = _oldest(tl.load(ages_ptr + every, own, other=0).to(tl.int32), misses, AGE_BITS)
        tl.store(victims_ptr + tl.cumsum(taken.to(tl.int32), 0) - 1, every, taken)

        tl.debug_barrier()
        new = tl.load(missing_ptr + out, entries < WIDTH, other=-1)
        victims = tl.load(victims_ptr + tl.cumsum((new >= 0).to(tl.int32), 0) - 1, new >= 0)
        tl.store(tags_ptr + victims, new, new >= 0)
        tl.store(ages_ptr + victims, 0, new >= 0)
        tl.store(hints_ptr + new % HINTS, victims, new >= 0)
        tl.store(placed_ptr + out, slot * PLACES + victims, new >= 0)


def hot_place(
    selection: Selection,
    sequences: Sequences,
    directory: Directory,
    totals: Tensor,
    placement: Placement,
) -> None:
    width, places = selection.rows.shape[1], directory.tags.shape[1]
    victims = selection.rows.new_empty(len(sequences), width)
    blocks = next_power_of_2(width), next_power_of_2(places)
    _place[(len(sequences),)](
        *selection, sequences.starts, sequences.slots, sequences.cache_rows, *directory, victims,
        placement.selection.rows, placement.missing, totals, selection.rows.stride(0),
        width, places, directory.hints.shape[1], OLDEST.bit_length(), *blocks,
        num_warps=min(16, max(1, blocks[1] // 256)),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _fetch(
    missing_ptr, placed_ptr, cache_ptr, buffer_ptr, count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    entries = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.load(missing_ptr + entries, entries < count, other=-1).to(tl.int64)[:, None]
    places = tl.load(placed_ptr + entries, entries < count, other=0).to(tl.int64)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    wanted = (rows >= 0) & (columns < WIDTH)
    values = tl.load(cache_ptr + rows * WIDTH + columns, wanted)
    tl.store(buffer_ptr + places * WIDTH + columns, values, wanted)


def hot_fetch(placement: Placement, cache: Tensor, buffer: Tensor) -> None:
    count, width = placement.missing.numel(), cache.shape[2]
    _fetch[(cdiv(count, FETCHED_ROWS),)](
        placement.missing, placement.selection.rows, cache, buffer, count,
        width, FETCHED_ROWS, next_power_of_2(width),
    )  # fmt: skip
