"""Timing one kernel on a GPU, and the least time that the hardware allows it."""

from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor
from triton.testing import do_bench

# An H100's, as measured by a large copy and a large bf16 matrix product.
BYTES_PER_SECOND, OPERATIONS_PER_SECOND = 3.0e12, 800e12
MOST_ERROR, TURNS = 1e-2, 5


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
Call = Callable[[], object]


class Peer(NamedTuple):
    name: str
    call: Call
    error: float | None = None
    graphed: bool = True


def timed(
    op: str,
    case: str,
    ours: Call,
    floor: float,
    error: float,
    peer: Peer | None = None,
) -> Row:
    """The median replay of each side's CUDA graph, with the L2 cache flushed before every one. The
    sides take several turns, since the GPU's clock follows its recent power."""
    runs: list[Call] = [_graph(ours).replay]
    if peer:
        runs.append(_graph(peer.call).replay if peer.graphed else peer.call)
    turns = [
        [1e3 * do_bench(run, warmup=10, rep=30, return_mode="median") for run in runs]
        for _ in range(TURNS)
    ]
    ours_us, *peer_us = map(median, zip(*turns, strict=True))
    if not peer:
        return Row(op, case, ours_us, None, None, floor, error)
    return Row(op, case, ours_us, peer.name, peer_us[0], floor, error, peer.error)


def timed_against_floor(op: str, case: str, ours: Call, floor: float, error: float) -> Row:
    return timed(op, case, ours, floor, error)._replace(peer="the floor", peer_us=floor)


def _graph(call: Call) -> torch.cuda.CUDAGraph:
    call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph


def floor_us(moved_bytes: float, operations: float = 0) -> float:
    return 1e6 * max(moved_bytes / BYTES_PER_SECOND, operations / OPERATIONS_PER_SECOND)


def checked_error(*pairs: tuple[Tensor, Tensor], most: float = MOST_ERROR) -> float:
    """The worst of (ours, reference). A wrong kernel is not timed."""
    errors = [float((a.float() - b.float()).norm() / b.float().norm()) for a, b in pairs]
    if not all(error < most for error in errors):
        raise ArithmeticError(f"relative errors of {errors}")
    return max(errors)
