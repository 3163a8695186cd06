import pytest
import torch

from disagg_kernels.backends import Kernels


@pytest.fixture(
    params=[torch.float32, torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)],
    ids=["fp32", "bf16", "fp16"],
)
def dtype(request):
    return request.param


@pytest.fixture(params=["reference", "triton"])
def kernels(request, device):
    return Kernels(device, request.param)


@pytest.fixture
def randn(device, dtype):
    return lambda *shape: torch.randn(shape, device=device).to(dtype)
