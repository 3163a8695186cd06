"""Pieces that several Triton kernels share."""

from functools import cache

import torch
import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# Triton's default rounds fp32 operands to tf32, and "ieee" takes minutes to compile for a large
# tile. Six bf16 products are as exact as fp32; only the interpreter lacks them.
FP32_PRODUCTS = tl.constexpr("ieee" if triton.knobs.runtime.interpret else "bf16x6")


def cdiv(count: int, size: int) -> int:
    """For the host. Triton's own two unwrap constexprs, which takes microseconds a call."""
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return count and 1 << (count - 1).bit_length()


def dot_width(width: int) -> int:
    """The smallest tile side that `tl.dot` accepts for this width."""
    return max(16, next_power_of_2(width))


@cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 32  # the interpreter: enough for small tests to take the split paths
    return torch.cuda.get_device_properties(device).multi_processor_count


@triton.jit
def dot(a, b, acc=None):
    return tl.dot(a, b, acc, input_precision=FP32_PRODUCTS)


@triton.jit
def sigmoid(x):
    # The tensor goes first: Triton 3.8's interpreter fails on constant * tensor.
    return tl.fdiv(1.0, 1.0 + tl.exp2(x * -LOG2_E))


@triton.jit
def ordered(bits):
    """Takes a float's bits to an integer in the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def load_tile(row_ptrs, valid, width, BLOCK: tl.constexpr):
    """[rows, BLOCK] from one pointer a row; zero past `width` and in rows that are not valid."""
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(row_ptrs[:, None] + columns, valid[:, None] & (columns < width), other=0.0)


@triton.jit
def store_tile(row_ptrs, tile, valid, WIDTH: tl.constexpr):
    columns = tl.arange(0, tile.shape[1])[None, :]
    tl.store(row_ptrs[:, None] + columns, tile, valid[:, None] & (columns < WIDTH))
