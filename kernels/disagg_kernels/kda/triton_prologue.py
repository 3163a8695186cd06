"""KDA's intra-chunk matrices in Triton, one program a (chunk, head).

With G the running sum of g inside the chunk and P(x)[i, j] = sum_c x[i] k[j] exp(G[i] - G[j]):

    T = (I + beta * strictly_lower(P(k)))^-1 * beta      w = T (k exp(G))      u = T v

P must be a matrix product to be fast, but exp(G[i]) * exp(-G[j]) overflows. So the triangle is
halved again and again: the block between two halves measures G from their boundary, which makes
both factors at most 1 for any gate. The inverse is merged upward over the same blocks, which is
forward substitution and stays accurate when keys repeat.
"""

import triton
import triton.language as tl

from disagg_kernels.kda.triton_chunks import CHUNK, chunk_bounds, first_chunk, sequence_bounds
from disagg_kernels.kda.triton_inputs import log_decay, unit
from disagg_kernels.triton_common import LOG2_E, dot, load_tile, sigmoid

LEVELS = tl.constexpr(6)  # log2(CHUNK)
# Sums of g are products with a 0/1 matrix, in fp16. The scale keeps slow gates out of its
# subnormal range, and the floor (a decay of 2^-200) keeps fast ones finite.
GATE_SCALE = tl.constexpr(256.0)
GATE_FLOOR = tl.constexpr(-200.0)


@triton.jit
def _decay_over(selected, g):
    """exp of the sum of g over the tokens that each row of `selected` [CHUNK, CHUNK] picks."""
    return tl.exp2(dot(selected.to(g.dtype), g) * (1.0 / GATE_SCALE))


@triton.jit
def _find_sequence(starts_ptr, sequence_count, chunk):
    found = -1
    for base in range(0, sequence_count, 128):
        numbers = base + tl.arange(0, 128)
        valid = numbers < sequence_count
        firsts = first_chunk(tl.load(starts_ptr + numbers, valid, other=0), numbers)
        found += tl.sum((valid & (firsts <= chunk)).to(tl.int32))
    return found


@triton.jit(do_not_specialize=["sequence_count"])
def prologue(
    q_ptr, k_ptr, v_ptr, gate_ptr, beta_ptr, a_log_ptr, bias_ptr, starts_ptr, offsets_ptr,
    qg_ptr, w_ptr, kg_ptr, ut_ptr, qk_ptr, decay_ptr,
    qkv_stride, gate_stride, beta_stride, sequence_count,
    HEADS: tl.constexpr, DIM: tl.constexpr, LOWER_BOUND: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    OPERAND: tl.constexpr = w_ptr.dtype.element_ty
    head, place = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    sequence = _find_sequence(starts_ptr, sequence_count, place)
    start, length, offset, chunks = sequence_bounds(starts_ptr, offsets_ptr, sequence)
    chunk = place - first_chunk(start, sequence)
    if chunk >= chunks:
        return
    first, end = chunk_bounds(chunk, length, offset)

    rows, lanes = tl.arange(0, CHUNK), tl.arange(0, BLOCK_D)
    i, j = rows[:, None], rows[None, :]
    valid = first + rows < end
    tokens = (start + first + rows).to(tl.int64)
    inputs = tokens * qkv_stride + head * DIM
    q = unit(load_tile(q_ptr + inputs, valid, DIM, BLOCK_D).to(tl.float32)) * DIM**-0.5
    k = unit(load_tile(k_ptr + inputs, valid, DIM, BLOCK_D).to(tl.float32))
    z = load_tile(gate_ptr + tokens * gate_stride + head * DIM, valid, DIM, BLOCK_D)
    z += tl.load(bias_ptr + head * DIM + lanes, lanes < DIM, other=0.0)[None, :]
    g = log_decay(z, tl.exp(tl.load(a_log_ptr + head)), LOWER_BOUND) * LOG2_E
    g = tl.where(valid[:, None], tl.where(g < GATE_FLOOR, GATE_FLOOR, g), 0.0)
    here = tl.program_id(0).to(tl.int64)
    tl.store(decay_ptr + here * BLOCK_D + lanes, tl.exp2(tl.sum(g, 0)))
    g = (g * GATE_SCALE).to(OPERAND)
    beta = sigmoid(tl.load(beta_ptr + tokens * beta_stride + head, valid, other=0.0).to(tl.float32))

    qk = tl.where(i == j, tl.sum(q * k, 1)[:, None], 0.0)
    q, k = q.to(OPERAND), k.to(OPERAND)
    inverse = (i == j).to(OPERAND)
    for level in range(LEVELS):
        boundary = (i >> level | 1) << level  # the first row of the later half of i's block
        between = ((j >= boundary) & (j <= i)) | ((j > i) & (j < boundary))
        decay = _decay_over(between, g).to(OPERAND)
        across = ((i ^ j) >> level == 1) & (i > j)
        decayed_k = k * decay
        qk = tl.where(across, dot(q * decay, tl.trans(decayed_k)), qk)
        lower = tl.where(across, dot(decayed_k, tl.trans(decayed_k)) * beta[:, None], 0.0)
        inverse -= dot(dot(inverse, lower.to(OPERAND)).to(OPERAND), inverse).to(OPERAND)
    tl.store(qk_ptr + here * CHUNK * CHUNK + i * CHUNK + j, qk)

    tile = here * CHUNK * BLOCK_D + i * BLOCK_D + lanes[None, :]
    tl.store(kg_ptr + tile, k * _decay_over(j > i, g))
    since_entry = _decay_over(j <= i, g)
    tl.store(qg_ptr + tile, q * since_entry)
    transform = (inverse * beta[None, :]).to(OPERAND)
    tl.store(w_ptr + tile, dot(transform, (k * since_entry).to(OPERAND)))
    v = load_tile(v_ptr + inputs, valid, DIM, BLOCK_D)
    u = dot(transform, v.to(tl.float32).to(OPERAND))
    tl.store(ut_ptr + here * CHUNK * BLOCK_D + i + lanes[None, :] * CHUNK, u)
