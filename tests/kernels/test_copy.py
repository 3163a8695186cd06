import numpy as np
import pytest
import torch

from disagg_kernels import copy
from disagg_kernels.copy import Runs, triton


def in_triton(runs, source, target, device):
    triton.copy_runs(Runs(runs.sources + source, runs.targets + target, runs.sizes), device)


@pytest.mark.parametrize("copy_runs", [copy.copy_runs, in_triton])
def test_runs_of_any_size_and_alignment(device, copy_runs):
    source = torch.randint(1, 256, (200_000,), dtype=torch.uint8, device=device)
    target, expected = torch.zeros_like(source), torch.zeros_like(source)
    runs = [(32, 48_000, 140_016), (7, 1, 1), (16, 16, 4), (3, 32, 2_048), (1_024, 4_096, 16)]
    for start, place, size in runs:
        expected[place : place + size] = source[start : start + size]
    copy_runs(Runs(*np.array(runs).T), source.data_ptr(), target.data_ptr(), device)
    assert torch.equal(target, expected)
