"""Timing one kernel on a GPU, and the least time that the hardware allows it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from triton.testing import do_bench

# An H100's, as measured by a large copy and a large bf16 matrix product.
BYTES_PER_SECOND, OPERATIONS_PER_SECOND = 3.0e12, 800e12
MOST_ERROR = 1e-2


class Row(NamedTuple):
    op: str
    case: str
    ours_us: float
    peer: str | None
    peer_us: float | None
    floor_us: float
    error: float  # relative, against the reference
    peer_error: float | None = None


Case = Callable[[], Row]


def microseconds(call: Callable[[], object], graphed: bool = True) -> float:
    """The median replay of a CUDA graph, with the L2 cache flushed before each."""
    call()
    torch.cuda.synchronize()
    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
    return 1e3 * do_bench(
        graph.replay if graphed else call, warmup=20, rep=100, return_mode="median"
    )


def floor_us(moved_bytes: float, operations: float = 0) -> float:
    return 1e6 * max(moved_bytes / BYTES_PER_SECOND, operations / OPERATIONS_PER_SECOND)


def checked_error(*pairs: tuple[Tensor, Tensor], most: float = MOST_ERROR) -> float:
    """The worst of (ours, reference). A wrong kernel is not timed."""
    errors = [float((a.float() - b.float()).norm() / b.float().norm()) for a, b in pairs]
    if not all(error < most for error in errors):
        raise ArithmeticError(f"relative errors of {errors}")
    return max(errors)
