"""Random numbers that depend on a seed, a token's number and nothing else."""

from torch import Tensor

SPLITMIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
# As signed integers: PyTorch's int64 arithmetic wraps as SplitMix64's does.
_STEP, _FIRST, _SECOND = (value - (1 << 64) for value in SPLITMIX)


def gumbel_noise(seeds: Tensor, numbers: Tensor, ids: Tensor) -> Tensor:
    """Of these token ids, for int64 seeds and numbers [rows, 1]. The argmax of scores plus this
    noise is a draw from their softmax, which rounding changes only if the best two nearly tie."""
    keys = _mix(_mix(seeds + _STEP) + numbers * _STEP)
    bits = _mix(keys + ids * _STEP)
    # The winners are the values near 0, where fp32 is dense, so rare tokens keep their true odds.
    uniform = ((_shift(bits, 1).float() + 0.5) * 2.0**-63).clamp_max(1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 30)) * _FIRST
    x = (x ^ _shift(x, 27)) * _SECOND
    return x ^ _shift(x, 31)


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << 64 - bits) - 1)
