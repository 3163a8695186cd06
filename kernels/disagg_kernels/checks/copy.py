"""Self-check probe of the KV transfer's copy kernel."""

import numpy as np
import torch
from torch import Tensor

from disagg_kernels.copy import Runs

# Source, target and size: whole words in several pieces, and bytes that are not aligned.
_RUNS = (32, 48_000, 70_016), (7, 1, 1), (3, 32, 2_050), (1_024, 4_096, 16)


def copied(device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """What the kernel wrote, and what it should have."""
    from disagg_kernels.copy import triton

    source = (torch.arange(120_000, device=device) % 251 + 1).to(torch.uint8)
    target, expected = torch.zeros_like(source), torch.zeros_like(source)
    for start, place, size in _RUNS:
        expected[place : place + size] = source[start : start + size]
    starts, places, sizes = np.array(_RUNS).T
    triton.copy_runs(Runs(starts + source.data_ptr(), places + target.data_ptr(), sizes), device)
    return [target], [expected]
