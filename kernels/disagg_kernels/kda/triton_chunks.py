"""How packed sequences are cut into chunks, computed on the device with no table.

A sequence is cut every CHUNK tokens, and the cutting starts afresh at its checkpoint offset, so
a checkpoint always falls between two chunks.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(64)


def workspace_chunks(tokens: int, sequences: int) -> int:
    return tokens // CHUNK.value + 2 * sequences


@triton.jit
def first_chunk(start, sequence):
    """Where a sequence's chunks begin in the workspace; each may have two short ones."""
    return start // CHUNK + 2 * sequence


@triton.jit
def sequence_bounds(starts_ptr, offsets_ptr, sequence, SIZE: tl.constexpr = CHUNK):
    """First token, length, checkpoint offset and number of chunks."""
    start = tl.load(starts_ptr + sequence)
    length = tl.load(starts_ptr + sequence + 1) - start
    offset = 0
    if offsets_ptr is not None:
        offset = tl.load(offsets_ptr + sequence)
    return start, length, offset, tl.cdiv(offset, SIZE) + tl.cdiv(length - offset, SIZE)


@triton.jit
def chunk_bounds(chunk, length, offset):
    """A chunk's first token and the one past its last, counted within the sequence."""
    before = tl.cdiv(offset, CHUNK)
    first = tl.where(chunk < before, chunk * CHUNK, offset + (chunk - before) * CHUNK)
    return first, tl.minimum(first + CHUNK, tl.where(chunk < before, offset, length))
