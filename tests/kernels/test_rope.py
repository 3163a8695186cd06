import pytest
import torch

from disagg_kernels.attention import GqaCache
from disagg_kernels.rope import Rotation, gqa_cache_write, rope, rope_cache_write
from tests.support.tensors import assert_near

ROWS, LIVE, E4M3 = [17, -1, 3, 47, 0], [0, 2, 3, 4], torch.float8_e4m3fn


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
    flat = cache.flatten(0, 1)
    assert_near(flat[[ROWS[t] for t in LIVE]], expected[LIVE], cache.dtype)
    assert flat[[row for row in range(len(flat)) if row not in ROWS]].isnan().all()


@pytest.mark.parametrize("pairs", [True, False])
def test_rope_leaves_the_other_channels(kernels, randn, dtype, device, pairs):
    x, rotation = randn(5, 3, 40), rotation_of(24, pairs, device)
    expected = torch.cat([rotated(x[..., :24], rotation), x[..., 24:]], -1)
    assert_near(kernels.bind(rope)(x, rotation), expected, dtype)


@pytest.mark.parametrize(("shared", "pairs"), [(64, True), (8, False), (64, None), (0, None)])
def test_mla_write_returns_the_rotated_query(kernels, randn, dtype, device, shared, pairs):
    rotation = None if pairs is None else rotation_of(shared, pairs, device)
    q, record = randn(5, 3, 16 + shared), randn(5, 48 + shared)
    expected_q = torch.cat([q[..., :16], rotated(q[..., 16:], rotation)], -1)
    expected = torch.cat([record[:, :48], rotated(record[:, None, 48:], rotation)[:, 0]], -1)
    cache = torch.full((4, 16, 48 + shared), torch.nan, dtype=dtype, device=device)
    rows = torch.tensor(ROWS, dtype=torch.int32, device=device)
    result = kernels.bind(rope_cache_write)(
        q, record[:, :48], record[:, 48:], rotation, cache, rows
    )
    assert_near(result, expected_q, dtype)
    check_written(cache, expected)


def test_gqa_write(kernels, randn, dtype, device):
    q, k, v = randn(5, 15, 24).split([9, 3, 3], 1)
    rotation = rotation_of(24, False, device)
    expected_q, expected_k = rotated(q, rotation), rotated(k, rotation)
    keys, values = torch.full((2, 4, 16, 3, 24), torch.nan, dtype=dtype, device=device)
    rows = torch.tensor(ROWS, dtype=torch.int32, device=device)
    assert_near(
        kernels.bind(gqa_cache_write)(q, k, v, rotation, GqaCache(keys, values), rows),
        expected_q,
        dtype,
    )
    assert_near(k, expected_k, dtype)
    check_written(keys, expected_k)
    check_written(values, v)


def test_gqa_write_to_8_bits_saturates(kernels, randn, device):
    q, k, v = randn(5, 15, 24).split([9, 3, 3], 1)
    v[0, 0, 0] = -1000
    pools = torch.full((2, 4, 16, 3, 24), torch.nan, device=device).to(E4M3)
    rows = torch.tensor(ROWS, dtype=torch.int32, device=device)
    cache = GqaCache(*pools, 0.125, 0.5)
    kernels.bind(gqa_cache_write)(q, k, v, rotation_of(24, False, device), cache, rows)
    for pool, scaled in zip(pools.float(), (k * 8, v * 2), strict=True):
        check_written(pool, scaled.float().clamp(-448, 448).to(E4M3).float())


@pytest.mark.parametrize("scale_format", ["arbitrary_fp32", "pow2_fp32"])
@pytest.mark.parametrize(("shared", "size"), [(64, 656), (0, 528)])
def test_packed_records(kernels, randn, dtype, device, scale_format, shared, size):
    """Scales that differ by tile, a tile whose largest value is 336, and one of zeros."""
    latent, key, q = randn(5, 4, 128) * randn(5, 4, 1).exp(), randn(5, shared), randn(5, 3, 80)
    latent[0, 0, 7], latent[2, 1] = 336, 0
    rotation = rotation_of(shared, True, device) if shared else None
    expected_key = rotated(key[:, None], rotation)[LIVE, 0]
    cache = torch.full((4, 16, size), 255, dtype=torch.uint8, device=device)
    rows = torch.tensor(ROWS, dtype=torch.int32, device=device)
    kernels.bind(rope_cache_write)(q, latent.flatten(1), key, rotation, cache, rows, scale_format)

    records, tiles = cache.flatten(0, 1)[rows[LIVE]].cpu(), latent[LIVE].float().cpu()
    scales, exact = records[:, 512:528].view(torch.float32), tiles.abs().amax(2).double() / 448
    if scale_format == "pow2_fp32":
        assert torch.equal(scales, (2 ** exact.clamp_min(1e-4).log2().ceil()).float())
    else:
        assert torch.equal(scales[exact > 0], exact[exact > 0].float()) and scales[0, 0] == 0.75
    expected = (tiles / scales[..., None]).flatten(1).to(E4M3)
    assert torch.equal(records[:, :512].view(E4M3).float(), expected.float())
    if shared:
        assert_near(records[:, 528:].view(torch.bfloat16), expected_key.cpu(), torch.bfloat16)
    assert (cache.flatten(0, 1) != 255).any(1).sum() == len(LIVE)
