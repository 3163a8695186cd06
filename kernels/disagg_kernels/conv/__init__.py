"""Depthwise causal convolution."""

from torch import Tensor

from disagg_kernels.batch import Sequences
from disagg_kernels.operation import Form, operation, require_dense, require_shape


@operation(triton="triton")
def conv(form: Form, x: Tensor, weight: Tensor, history: Tensor, sequences: Sequences) -> Tensor:
    """SiLU(conv(x)) for x [T, C] and weight [taps, C], oldest tap first.

    history [slots, taps - 1, C] is a ring of each request's latest inputs: position p is in row
    p % (taps - 1), so a decoding token writes one row. Rows before position 0 are never used.
    """
    check_conv(x, weight, history, sequences)
    return form(x, weight, history, sequences)


def check_conv(x: Tensor, weight: Tensor, history: Tensor, sequences: Sequences) -> None:
    taps, channels = weight.shape
    require_shape("x", x, len(sequences.owners), channels)
    require_dense("weight", weight, taps, channels)
    require_dense("history", history, len(history), taps - 1, channels)
