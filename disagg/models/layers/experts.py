"""This rank's routed experts of a layer, stacked: whole ones, or a shard of each."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from disagg.common.errors import ModelError
from disagg.distributed.tensor_parallel import Share
from disagg.models.layers.linear import Bound, Gemv
from disagg.models.quantization.matrices import can_merge, merged
from disagg.models.scope import Scope, TensorSource
from disagg_kernels.gemv import Matrix, alike, gemv_experts, most_routed_tokens
from disagg_kernels.moe import Limit, moe_experts
from disagg_kernels.operation import Operation
from disagg_kernels.quantized import quantised_experts, rounding
from disagg_kernels.quantized.matrix import Quantized
from disagg_kernels.rounding import Activations

_NAMES, _NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class Experts:
    """The `held` ones of `count` experts. In a small batch, a `shared` expert with these matrices
    may run in the same kernels."""

    def __init__(
        self,
        scope: Scope,
        held: range,
        count: int,
        hidden: int,
        share: Share,
        limit: Limit,
        active: int,
        shared: tuple[Matrix, Matrix] | None = None,
    ) -> None:
        gate, up, down = _NUMBERED if scope.has("0.w1") else _NAMES
        if scope.has("gate_up_proj"):
            fused = _FusedExperts(scope.source, scope.prefix, count)
            scope = replace(scope, source=fused, read_quantized=lambda *_: None)
        first = _stacked(scope, held, (gate, up), share, hidden)
        second = _stacked(scope, held, (down,), hidden, share)
        op: Operation[..., Tensor] = moe_experts
        common = dict(limit=limit, active=min(active, len(held)))
        traits: dict[str, object] = dict(weights=(first, second), **common)
        if isinstance(first, Quantized) and isinstance(second, Quantized):
            op = quantised_experts
            traits["four_bit"] = first.four_bit and second.four_bit
        elif type(first) is not type(second):
            raise _unlike(scope, 0, down)
        mix, backend = scope.bind(op, **traits), scope.backend(op, **traits)
        self.rounding = rounding(backend, first) if isinstance(first, Quantized) else None
        first, second = (op.arranged(backend, matrix) for matrix in (first, second))
        weights: dict[str, Any] = dict(gate_up=first, down=second, limit=limit)

        shared = shared if shared and all(map(alike, (first, second), shared)) else None
        most, gemv = most_routed_tokens(count, active), None
        matrices = first, second, *(shared or ())
        if most and (run := scope.offer(gemv_experts, matrices=matrices, **common)):
            gemv = Gemv(partial(run, shared=shared, **weights), most)
        self._mix = Bound(partial(mix, **weights), self.rounding, gemv)
        self._most_with_shared = most if gemv and shared else -1

    def adds_shared(self, tokens: int) -> bool:
        return tokens <= self._most_with_shared

    def __call__(
        self, x: Activations, experts: Tensor, weights: Tensor, addend: Tensor | None = None
    ) -> Tensor:
        return self._mix(x, experts, weights, addend=addend)


def _stacked(
    scope: Scope, held: range, names: Sequence[str], rows: int | Share, columns: int | Share
) -> Tensor | Quantized:
    """[experts held, the named matrices' rows, columns], filled an expert at a time."""

    def load(expert: int) -> Tensor | Quantized:
        pieces = [scope.matrix(f"{expert}.{name}", rows, columns) for name in names]
        if not can_merge(pieces[0], pieces[-1]):
            raise _unlike(scope, expert, names[-1])
        return merged(pieces)

    first = load(held.start)
    stacks = [x.new_empty(len(held), *x.shape) for x in _tensors(first)]
    for number, expert in enumerate(() if stacks[0].is_meta else held):  # a dry run needs shapes
        matrix = load(expert) if number else first
        if _layout(matrix) != _layout(first):
            raise _unlike(scope, expert, names[0])
        for stack, tensor in zip(stacks, _tensors(matrix), strict=True):
            stack[number] = tensor
    if isinstance(first, Quantized):
        return first.with_tensors(*stacks)
    return stacks[0]


class _FusedExperts:
    """Presents a checkpoint's stacks, gate_up_proj and down_proj, as a matrix for each expert."""

    def __init__(self, source: TensorSource, prefix: str, count: int) -> None:
        self._source, self._prefix, self._count = source, prefix, count

    def has(self, prefix: str) -> bool:
        return self._source.has(prefix)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._source.shape_of(name)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        (expert, matrix, _), (rows, columns) = name.removeprefix(self._prefix).split("."), shape
        if matrix == "down_proj":
            return self._source.read(self._prefix + matrix, (self._count, *shape))[int(expert)]
        both = self._source.read(self._prefix + "gate_up_proj", (self._count, 2 * rows, columns))
        return both[int(expert)].chunk(2)[matrix == "up_proj"]


def _tensors(matrix: Tensor | Quantized) -> tuple[Tensor, ...]:
    return matrix.tensors if isinstance(matrix, Quantized) else (matrix,)


def _layout(matrix: Tensor | Quantized) -> object:
    return (matrix.encoding, matrix.block) if isinstance(matrix, Quantized) else None


def _unlike(scope: Scope, expert: int, name: str) -> ModelError:
    return ModelError(
        f"{scope.prefix}{expert}.{name} is not quantized as the layer's other experts are, "
        "which is not implemented"
    )
