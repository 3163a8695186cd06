import pytest
import torch

from disagg_kernels.backends import Kernels
from disagg_kernels.hyper_connections import Connection, Written, hyper_read, hyper_write, triton
from tests.support.hopper import hopper_kernels
from tests.support.tensors import assert_near


@pytest.mark.parametrize(("tokens", "count", "hidden"), [(3, 4, 4096), (37, 3, 72)])
def test_triton_mixes_as_the_reference(randn, dtype, device, tokens, count, hidden, monkeypatch):
    monkeypatch.setattr(triton, "TOKEN_GROUPS", 2)
    check_mixing(Kernels(device, "triton"), randn, dtype, device, tokens, count, hidden)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16])
def test_hopper_mixes_as_the_reference(randn, dtype, device, monkeypatch):
    """Each cluster has several tiles, and the last is partial."""
    tokens, hidden = (43, 512) if device.type == "cpu" else (2003, 4096)
    kernels = hopper_kernels(device, monkeypatch, "hyper_read")
    check_mixing(kernels, randn, dtype, device, tokens, 4, hidden)


def check_mixing(tested, randn, dtype, device, tokens, count, hidden):
    logits = count * (count + 2)
    projection = randn(logits, count * hidden) * (count * hidden) ** -0.5
    connection = Connection(projection, randn(logits).float(), randn(3).float(), 1e-6, 20)
    streams, output, norm_weight = (
        randn(tokens, count, hidden) * 3,
        randn(tokens, hidden),
        randn(hidden),
    )
    results = []
    for kernels in (tested, Kernels(device, "reference")):
        read = kernels.bind(hyper_read, dtype=dtype, streams=count, hidden=hidden)
        x, mixing = read(streams, connection, norm_weight, 1e-5)
        written, updated = Written(output, mixing), streams.clone()
        y, later = read(updated, connection, norm_weight, 1e-5, written)
        assert_near(updated, kernels.bind(hyper_write)(streams, *written), dtype)
        results.append([x, *mixing, updated, y, *later])
    for number, (actual, expected) in enumerate(zip(*results, strict=True)):
        # The second read starts from streams that were rounded to `dtype`.
        assert_near(actual, expected, actual.dtype if number < 3 else dtype)
