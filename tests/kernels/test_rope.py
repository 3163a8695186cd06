import pytest
import torch

from disagg_kernels.rope import Rotation
from tests.support.tensors import assert_near

ROWS = [17, -1, 3, 47, 0]


def rotation_of(width, pairs, device):
    angles = torch.rand(len(ROWS), width // 2, device=device) * 6
    return Rotation(angles.cos(), angles.sin(), pairs)


def rotated(x, rotation):
    """As a product of complex numbers; x is [T, H, rotated channels]."""
    if rotation is None:
        return x.clone()
    axis = -1 if rotation.pairs else -2
    parts = x.double().unflatten(-1, (-1, 2) if rotation.pairs else (2, -1)).unbind(axis)
    z = torch.complex(*parts) * torch.complex(rotation.cos, rotation.sin)[:, None]
    return torch.stack([z.real, z.imag], axis).flatten(-2)


def check_written(cache, expected):
    flat, live = cache.flatten(0, 1), [t for t, row in enumerate(ROWS) if row >= 0]
    assert_near(flat[[ROWS[t] for t in live]], expected[live], cache.dtype)
    assert flat[[row for row in range(len(flat)) if row not in ROWS]].isnan().all()


@pytest.mark.parametrize("pairs", [True, False])
def test_rope_leaves_the_other_channels(kernels, randn, dtype, device, pairs):
    x, rotation = randn(5, 3, 40), rotation_of(24, pairs, device)
    expected = torch.cat([rotated(x[..., :24], rotation), x[..., 24:]], -1)
    assert_near(kernels.rope(x, rotation), expected, dtype)


@pytest.mark.parametrize(("shared", "pairs"), [(64, True), (8, False), (64, None), (0, None)])
def test_mla_write_returns_the_rotated_query(kernels, randn, dtype, device, shared, pairs):
    rotation = None if pairs is None else rotation_of(shared, pairs, device)
    q, record = randn(5, 3, 16 + shared), randn(5, 48 + shared)
    expected_q = torch.cat([q[..., :16], rotated(q[..., 16:], rotation)], -1)
    expected = torch.cat([record[:, :48], rotated(record[:, None, 48:], rotation)[:, 0]], -1)
    cache = torch.full((4, 16, 48 + shared), torch.nan, dtype=dtype, device=device)
    rows = torch.tensor(ROWS, dtype=torch.int32, device=device)
    result = kernels.rope_cache_write(q, record[:, :48], record[:, 48:], rotation, cache, rows)
    assert_near(result, expected_q, dtype)
    check_written(cache, expected)


def test_gqa_write(kernels, randn, dtype, device):
    q, k, v = randn(5, 15, 24).split([9, 3, 3], 1)
    rotation = rotation_of(24, False, device)
    expected_q, expected_k = rotated(q, rotation), rotated(k, rotation)
    keys, values = torch.full((2, 4, 16, 3, 24), torch.nan, dtype=dtype, device=device)
    rows = torch.tensor(ROWS, dtype=torch.int32, device=device)
    assert_near(kernels.gqa_cache_write(q, k, v, rotation, keys, values, rows), expected_q, dtype)
    assert_near(k, expected_k, dtype)
    check_written(keys, expected_k)
    check_written(values, v)
