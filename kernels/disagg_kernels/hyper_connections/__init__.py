"""Hyper-connections: S residual streams, mixed around each sublayer."""

from typing import NamedTuple

from torch import Tensor

from disagg_kernels.operation import Form, operation, require_dense
from disagg_kernels.rounding import Activations, hinted


class Connection(NamedTuple):
    """One sublayer's weights. Its 2 S + S^2 mixing logits are [read | write | carry]."""

    projection: Tensor  # [2 S + S^2, S * hidden]
    base: Tensor  # [2 S + S^2] fp32
    scale: Tensor  # [3] fp32, one for each kind of logit
    eps: float
    sinkhorn_rounds: int


class Mixing(NamedTuple):
    write: Tensor  # [T, S] fp32: the sublayer's share in each stream
    carry: Tensor  # [T, S, S] fp32: the share of old stream i in new stream j


class Written(NamedTuple):
    output: Tensor  # [T, hidden]
    mixing: Mixing


@operation(hopper="hopper", triton="triton")
def hyper_read(
    form: Form,
    streams: Tensor,
    connection: Connection,
    norm_weight: Tensor,
    norm_eps: float,
    written: Written | None = None,
    rounding: int | None = None,
) -> tuple[Activations, Mixing]:
    """The sublayer's normalised input [T, hidden], from streams [T, S, hidden]. They are first
    updated in place, as by `hyper_write`, if the last sublayer has `written`."""
    if written:
        _check_write(streams, *written)
    _, count, hidden = streams.shape
    require_dense("streams", streams, *streams.shape)
    require_dense("projection", connection.projection, count * (count + 2), count * hidden)
    require_dense("base", connection.base, count * (count + 2))
    require_dense("scale", connection.scale, 3)
    require_dense("norm_weight", norm_weight, hidden)
    return hinted(form, rounding, len(streams))(streams, connection, norm_weight, norm_eps, written)


@operation(triton="triton")
def hyper_write(form: Form, streams: Tensor, output: Tensor, mixing: Mixing) -> Tensor:
    """The streams after a sublayer that gave `output` [T, hidden]."""
    _check_write(streams, output, mixing)
    return form(streams, output, mixing)


def _check_write(streams: Tensor, output: Tensor, mixing: Mixing) -> None:
    tokens, count, hidden = streams.shape
    require_dense("streams", streams, *streams.shape)
    require_dense("output", output, tokens, hidden)
    require_dense("write", mixing.write, tokens, count)
    require_dense("carry", mixing.carry, tokens, count, count)
