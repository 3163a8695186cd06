import pytest
import torch

from disagg.models.layers.linear import Linear


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scale", [1e-7, 0.05, 1e6])
def test_a_cpu_product_is_fp32_however_the_weights_are_held(stored, scale):
    torch.manual_seed(0)
    weight, bias = ((torch.randn(shape) * scale).to(stored).float() for shape in ((70, 96), (70,)))
    x = torch.randn(5, 200)[:, 7:103]
    expected = x.double() @ weight.double().T + bias
    assert (Linear(weight, bias)(x) - expected).norm() < 1e-6 * expected.norm()
