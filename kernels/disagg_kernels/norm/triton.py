import triton
import triton.language as tl
from torch import Tensor

from disagg_kernels.triton_common import load_tile, sigmoid, store_tile

BLOCK_ROWS = 16


@triton.jit(do_not_specialize=["row_count"])
def _gated_norm(
    x_ptr, gate_ptr, weight_ptr, gate_stride, row_count, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)  # token * HEADS + head
    valid = rows < row_count
    x_ptrs = x_ptr + rows.to(tl.int64) * DIM
    gate_ptrs = gate_ptr + (rows // HEADS).to(tl.int64) * gate_stride + rows % HEADS * DIM
    x = load_tile(x_ptrs, valid, DIM, BLOCK_D).to(tl.float32)
    gate = load_tile(gate_ptrs, valid, DIM, BLOCK_D).to(tl.float32)
    channels = tl.arange(0, BLOCK_D)
    weight = tl.load(weight_ptr + channels, channels < DIM).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None] * weight[None, :]
    store_tile(x_ptrs, normed * sigmoid(gate), valid, DIM)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, heads, dim = x.shape
    _gated_norm[(triton.cdiv(tokens * heads, BLOCK_ROWS),)](
        x, gate, weight, gate.stride(0), tokens * heads, eps,
        heads, dim, BLOCK_ROWS, triton.next_power_of_2(dim),
    )  # fmt: skip
    return x
