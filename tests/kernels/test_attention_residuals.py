import pytest
import torch

from disagg_kernels.attention_residuals import depth_read
from tests.support.tensors import assert_near


def normed(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


@pytest.mark.parametrize(
    ("banked", "adds", "norms"), [(0, False, True), (1, True, False), (3, True, True)]
)
def test_depth_read(kernels, randn, dtype, banked, adds, norms):
    x, bank, query = randn(5, 200), randn(4, 5, 200) * 3, randn(200).float() / 8
    bank[banked:] = torch.nan
    addend, weight = randn(5, 200) if adds else None, randn(200) if norms else None
    total = x.double() + (addend if adds else 0)
    candidates = torch.cat([bank[:banked].double(), total[None]])
    shares = (normed(candidates, 0.3) @ query.double()).softmax(0)
    expected = (shares[..., None] * candidates).sum(0)
    out = kernels.bind(depth_read)(x, addend, bank, banked, query, weight, 0.3)
    assert_near(out, normed(expected, 0.3) * weight if norms else expected, dtype)
    assert_near(x, total, dtype)
