"""The expert products of both slices, against the floor."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.inputs import CUDA, randn
from benchmarks.peers import Peers
from benchmarks.timing import (
    Case,
    Row,
    checked_error,
    floor_us,
    timed_against_floor,
)
from disagg_kernels.backends import Kernels
from disagg_kernels.moe import moe_experts

ACTIVE = 8
SHAPES = {"glm": (64, 4096, 2048), "kimi": (256, 2304, 1024)}  # experts, hidden, width


def cases(ours: Kernels, peers: Peers | None) -> Iterator[tuple[str, Case]]:
    for model in SHAPES:
        for tokens in (1, 64, 256, 8192):
            yield "moe_experts", partial(_experts, ours, model, tokens)


def _experts(ours: Kernels, model: str, tokens: int) -> Row:
    count, hidden, width = SHAPES[model]
    weights, experts = torch.rand(tokens, count, device=CUDA).topk(ACTIVE)
    gate_up, down = randn(count, 2 * width, hidden) * hidden**-0.5, randn(count, hidden, width)
    inputs = randn(tokens, hidden), experts.int(), weights, gate_up, down, None
    call = partial(ours.bind(moe_experts), *inputs)
    error = checked_error((call(), Kernels(CUDA, "reference").bind(moe_experts)(*inputs)))
    values = 3 * hidden * width
    floor = floor_us(2 * values * len(experts.unique()), 2 * values * experts.numel())
    return timed_against_floor("moe_experts", f"{model}-{tokens}", call, floor, error)
