"""The tables of tilings.py for other GPUs. These fit 64 KiB of shared memory, and are not tuned."""

from functools import cache
from math import inf

import torch

from disagg_kernels.quantised.tilings import EXPERTS, LINEAR, Table, Tiling
from disagg_kernels.targets import target_of


@cache
def tables_for(device: torch.device) -> tuple[Table, Table]:
    """Of linears, and of experts."""
    target = target_of(device)
    if target.large_tiles:
        return LINEAR, EXPERTS
    few, widened = Tiling(16, 64, 128, 4, 2, programs=264), Tiling(64, 64, 64, 4, 2)
    many = Tiling(128, 128, 128, 8, 2, rounds=True) if target.multiplies_fp8 else widened
    linear, experts = {64: few, inf: many}, {16: few, inf: many}
    return (
        {"rows": linear, "blocks": linear, "groups": linear | {inf: widened}},
        {"rows": experts, "blocks": experts, "groups": experts | {inf: widened}},
    )
