"""The host's side of hopper_activation.cuh."""

from disagg_kernels.moe import Limit, SoftLimits

SOURCE = "moe/hopper_activation.cuh"


def activation(limit: Limit) -> tuple[tuple[tuple[str, int], ...], tuple[float, float]]:
    """The kernel's constants, and its arguments `gate_limit` and `up_limit`."""
    soft = isinstance(limit, SoftLimits)
    gate, up = limit if isinstance(limit, tuple) else (limit, limit)
    kinds = dict(CLAMPED=not soft and gate is not None, SOFT_GATE=soft, SOFT_UP=soft and bool(up))
    return tuple(kinds.items()), (gate or 0, up or 0)
