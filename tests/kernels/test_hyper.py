import pytest
import torch

from disagg_kernels.backends import Kernels
from disagg_kernels.hyper import Connection
from tests.support.tensors import assert_near


@pytest.mark.parametrize(("count", "hidden"), [(4, 4096), (3, 72)])
def test_triton_mixes_as_the_reference(randn, dtype, device, count, hidden):
    if device.type == "cpu" and dtype != torch.float32:
        pytest.skip("PyTorch has no bf16 product with an fp32 result on a CPU")
    logits = count * (count + 2)
    projection = randn(logits, count * hidden) * (count * hidden) ** -0.5
    connection = Connection(projection, randn(logits).float(), randn(3).float(), 1e-6, 20)
    streams, output, norm_weight = randn(3, count, hidden) * 3, randn(3, hidden), randn(hidden)
    results = []
    for backend in ("triton", "reference"):
        kernels = Kernels(device, backend)
        x, mixing = kernels.hyper_read(streams, connection, norm_weight, 1e-5)
        results.append([x, *mixing, kernels.hyper_write(streams, output, mixing)])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, actual.dtype)
