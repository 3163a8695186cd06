"""Random quantized matrices beside the weights that they stand for, and rounding to e4m3."""

import torch

from disagg_kernels.quantized.matrix import Quantized

E4M3, E2M1 = torch.float8_e4m3fn, [0, 0.5, 1, 1.5, 2, 3, 4, 6]
BLOCKS = {"rows": (1, None), "blocks": (128, 128), "thin": (2, 128), "narrow": (4, 16)}
GROUPS = {"mxfp4": 32, "nvfp4": 16, "int4": 32, "int4-128": 128}


def random_matrix(kind, device, *shape):
    """A quantized matrix, and its weights worked out one by one. Neighbouring scales differ."""
    *leading, rows, columns = shape
    high, wide = BLOCKS.get(kind) or (1, GROUPS[kind])
    wide = wide or columns
    grid, row_scales = (*leading, -(-rows // high), -(-columns // wide)), []
    if kind in GROUPS:
        codes = torch.randint(16, shape)
        values = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()
        numbers = torch.tensor(E2M1)[codes % 8] * (1 - codes // 8 * 2)
    if kind == "mxfp4":
        scales = torch.randint(119, 124, grid).byte()
        factors = 2.0 ** (scales.double() - 127)
    elif kind == "nvfp4":  # every scale there is, zero and the subnormal ones too
        scales = torch.randint(127, grid).byte().view(E4M3)
        row_scales = [(torch.rand(*leading, rows) + 0.2) / 200 / columns**0.5]
        factors = scales.double() * row_scales[0][..., None]
    elif kind in GROUPS:
        numbers, scales = codes - 8, (torch.randn(grid) / 4 / columns**0.5).bfloat16()
        factors = scales.double()
    else:
        values = numbers = (torch.randn(shape) * 100).clamp(-448, 448).to(E4M3)
        scales = factors = (torch.rand(grid) + 0.2) / 100 / columns**0.5
    each = factors[..., torch.arange(rows)[:, None] // high, torch.arange(columns) // wide]
    values, scales, *row_scales = (x.to(device) for x in (values, scales, *row_scales))
    matrix = Quantized(values, scales, (high, wide), *row_scales)
    return matrix, (numbers.double() * each).to(device)


def rounded(x, block_columns):
    def one(block):
        scale = (block.abs().amax(-1, keepdim=True) / 448).clamp_min(1e-30)
        return (block * (1 / scale)).to(E4M3).double() * scale

    return torch.cat([one(block) for block in x.float().split(block_columns, -1)], -1)
