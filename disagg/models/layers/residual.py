"""The residual stream, from which a sublayer reads its input and to which it writes its output."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from disagg.models.layers.norm import RmsNorm
from disagg_kernels.hyper_connections import Connection, Mixing, Written
from disagg_kernels.rounding import Activations


class HyperConnection(NamedTuple):
    """One sublayer's hyper-connection weights, and the kernels that apply them."""

    weights: Connection
    read: Callable[..., tuple[Activations, Mixing]]
    write: Callable[..., Tensor]


class SublayerInput(NamedTuple):
    """The norm, and any hyper-connection, through which a sublayer reads the residual."""

    norm: RmsNorm
    connection: HyperConnection | None = None


class Residual(Protocol):
    def read(self, sublayer: SublayerInput) -> Activations: ...

    def write(self, output: Tensor) -> None: ...

    def keep(self, rows: Tensor) -> None:
        """Drop the other tokens. It follows a write."""

    def result(self) -> Tensor:
        """[T, hidden]. It follows a write."""

    def carried(self, layer: int) -> list[Tensor]:
        """The tensors that pass between pipeline stages before `layer`: those to send, or for a new
        residual those to receive into."""


class Sum:
    """A plain residual. The next read adds an output, in the same launch as its norm."""

    def __init__(self, x: Tensor) -> None:
        self._x = x
        self._output: Tensor | None = None

    def read(self, sublayer: SublayerInput) -> Activations:
        return sublayer.norm.for_projection(self._x, self._output)

    def write(self, output: Tensor) -> None:
        self._output = output

    def keep(self, rows: Tensor) -> None:
        assert self._output is not None
        self._x, self._output = self._x.index_select(0, rows), self._output.index_select(0, rows)

    def result(self) -> Tensor:
        assert self._output is not None
        return self._x + self._output

    def carried(self, layer: int) -> list[Tensor]:
        return [self._x if self._output is None else self.result()]


class Streams:
    """Hyper-connections: several residuals, [T, streams, hidden]. An output is mixed in by the
    next read."""

    _mixing: Mixing
    _connection: HyperConnection  # of the latest read

    def __init__(self, x: Tensor, count: int) -> None:
        self._streams = torch.stack([x] * count, 1)
        self._written: Written | None = None

    def read(self, sublayer: SublayerInput) -> Activations:
        norm, connection = sublayer
        assert connection
        self._connection = connection
        x, self._mixing = connection.read(
            self._streams, connection.weights, norm.weight, norm.eps, self._written, norm.rounding
        )
        return x

    def write(self, output: Tensor) -> None:
        self._written = Written(output, self._mixing)

    def keep(self, rows: Tensor) -> None:
        assert self._written
        whole = self._streams, self._written.output, *self._written.mixing
        self._streams, output, *mixing = (x.index_select(0, rows) for x in whole)
        self._written = Written(output, Mixing(*mixing))

    def result(self) -> Tensor:
        return self._settled().mean(1)

    def carried(self, layer: int) -> list[Tensor]:
        return [self._settled() if self._written else self._streams]

    def _settled(self) -> Tensor:
        assert self._written
        return self._connection.write(self._streams, *self._written)
