"""Weight loading for one layer: its prefix in the checkpoint, its shard, device and kernels.

An axis given as a `Share` is read only in part, so a layer shards itself by naming its heads or its
width as one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from disagg.common.errors import ModelError
from disagg.distributed.tensor_parallel import ONE_RANK, Ranks, Share
from disagg.kv_cache.format import CacheFormat
from disagg.models.layers.linear import Bound, Gemv, Linear, Projection, SideBySide
from disagg.models.quantization.matrices import can_merge, holds_nan, in_fp8, merged, share_of
from disagg_kernels.backends import Kernels
from disagg_kernels.gemv import Matrix, gemv, most_tokens
from disagg_kernels.operation import Operation, P, R
from disagg_kernels.quantized import quantised_linear, rounding
from disagg_kernels.quantized.matrix import Quantized

META = torch.device("meta")


class TensorSource(Protocol):
    def has(self, prefix: str) -> bool: ...

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Of a tensor that it has."""

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor: ...


class Shapes:
    """A source of meta tensors, for building layers without their weights."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def has(self, prefix: str) -> bool:
        return False

    def shape_of(self, name: str) -> tuple[int, ...]:
        raise KeyError(name)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=META)


@dataclass(frozen=True)
class Scope:
    source: TensorSource
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype
    cache_format: CacheFormat = field(default_factory=CacheFormat)
    prefix: str = ""
    layer: int = -1
    ranks: Ranks = ONE_RANK
    # A module's name, rows and columns -> its whole matrix, if that is stored quantized.
    read_quantized: Callable[[str, int, int], Quantized | None] = lambda *_: None
    to_fp8: bool = False  # the matrices that are not
    drafts: bool = False  # the checkpoint's MTP layer is loaded too, if it has one
    on_host: bool = False  # sparse attention's latents
    layerwise: bool = False  # blocks are only outlined, until Model.load_block reads one
    zero_centred: bool = False  # an RMSNorm multiplies by 1 + its weight

    def at(self, *spellings: str) -> "Scope":
        """A submodule, under the first of its spellings that the checkpoint uses."""
        return replace(self, prefix=f"{self.prefix}{self.spelling(*spellings)}.")

    def spelling(self, *names: str) -> str:
        """The first of these that the checkpoint has, or else the very first."""
        return next(filter(self.has, names), names[0]) if len(names) > 1 else names[0]

    def at_layer(self, layer: int) -> "Scope":
        return replace(self.at(f"layers.{layer}"), layer=layer)

    def outline(self) -> "Scope":
        """The same place, for a layer that another rank holds. Nothing is read or bound."""
        source, kernels = Shapes(self.dtype), Kernels(torch.device("cpu"))
        plain: dict[str, Any] = dict(read_quantized=lambda *_: None, to_fp8=False)
        return replace(self, source=source, kernels=kernels, device=META, **plain)

    def bind(self, op: Operation[P, R], **traits: Any) -> Callable[P, R]:
        """Binds a kernel operation for a layer with these shapes and formats. They choose its
        backend, and are the arguments of its probe in the self-check."""
        return self.kernels.bind(op, dtype=self.dtype, **traits)

    def offer(self, op: Operation[P, R], **traits: Any) -> Callable[P, R] | None:
        """As `bind`, for an operation that the layer can do without."""
        return self.kernels.offer(op, dtype=self.dtype, **traits)

    def backend(self, op: Operation[P, R], **traits: Any) -> str:
        return self.kernels.choose(op, dtype=self.dtype, **traits).backend

    def has(self, name: str) -> bool:
        return self.source.has(self.prefix + name)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self.source.shape_of(self.prefix + name)

    def view(self, name: str, *shape: int | Share) -> Tensor:
        """This rank's part of the tensor as stored, for a caller that copies it into place."""
        axes = [Share.of(axis) for axis in shape]
        whole = self.source.read(self.prefix + name, tuple(axis.whole for axis in axes))
        return whole[tuple(axis.slice for axis in axes)]

    def tensor(self, name: str, *shape: int | Share, dtype: torch.dtype | None = None) -> Tensor:
        return self.view(name, *shape).to(self.device, dtype or self.dtype, copy=True)

    def matrix(self, module: str, rows: int | Share, columns: int | Share) -> Tensor | Quantized:
        """A module's weight, quantized if the checkpoint or --quantization says so."""
        rows, columns = Share.of(rows), Share.of(columns)
        if stored := self.read_quantized(self.prefix + module, rows.whole, columns.whole):
            if holds_nan(shard := share_of(stored, rows, columns, self.device)):
                raise ModelError(f"the weights of {self.prefix}{module} are corrupt: one is NaN")
            return shard
        if not self.to_fp8:
            return self.tensor(f"{module}.weight", rows, columns)
        # Whole rows, so that the scales, and with them the model, are those of any group's size.
        whole_rows = in_fp8(self.view(f"{module}.weight", rows, columns.whole).to(self.device))
        if columns.count == columns.whole:
            return whole_rows
        return share_of(whole_rows, Share.of(rows.count), columns, self.device)

    def plain_matrix(self, module: str, rows: int | Share, columns: int | Share) -> Tensor:
        """A weight that is used in the model's dtype, however it is stored."""
        matrix = replace(self, to_fp8=False).matrix(module, rows, columns)
        return matrix.dequantized(self.dtype) if isinstance(matrix, Quantized) else matrix

    def linear(
        self, inputs: int | Share, *, bias: bool = False, **outputs: int | Share
    ) -> Projection:
        """The named projections of one input, merged into as few products as their formats allow.
        With a share of the inputs it gives one term of a sum over the ranks."""
        return self.joined(inputs, list(outputs.items()), bias=bias)

    def joined(
        self, inputs: int | Share, outputs: Sequence[tuple[str, int | Share]], *, bias: bool = False
    ) -> Projection:
        """As `linear`, for modules and their rows. One module may give several runs of rows."""
        matrices = [self.matrix(name, rows, inputs) for name, rows in outputs]
        runs: list[list[int]] = []
        for number, matrix in enumerate(matrices):
            if runs and can_merge(matrices[runs[-1][0]], matrix):
                runs[-1].append(number)
            else:
                runs.append([number])
        products = []
        for run in runs:
            biases = None
            if bias:
                named = (outputs[number] for number in run)
                biases = torch.cat([self.tensor(f"{name}.bias", rows) for name, rows in named])
                biases *= Share.of(inputs).start == 0  # the sum has it once
            products.append(self.product(merged([matrices[number] for number in run]), biases))
        return products[0] if len(products) == 1 else SideBySide(products)

    def dense(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """The projection by a weight that is not quantized."""
        return Linear(weight, bias, self.gemv(weight, bias))

    def gemv(self, matrix: Matrix, bias: Tensor | None = None) -> Gemv | None:
        run = self.offer(gemv, matrices=(matrix,), biased=bias is not None)
        return Gemv(partial(run, matrix=matrix, bias=bias), most_tokens(matrix)) if run else None

    def product(self, matrix: Matrix, bias: Tensor | None = None) -> Projection:
        if isinstance(matrix, Tensor):
            return self.dense(matrix, bias)
        traits = dict(weights=(matrix,), four_bit=matrix.four_bit, biased=bias is not None)
        product = partial(self.bind(quantised_linear, **traits), matrix=matrix, bias=bias)
        block = rounding(self.backend(quantised_linear, **traits), matrix)
        return Bound(product, block, self.gemv(matrix, bias))
