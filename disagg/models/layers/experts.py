"""Loads a layer's routed experts.

The routed experts of a layer, stacked. Each rank holds a share of every expert's width, so the
ranks always have equal work.
"""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from disagg.common.errors import ModelError
from disagg.distributed.tensor_parallel import Share
from disagg.models.quantization.matrices import can_merge, merged
from disagg.models.scope import Scope
from disagg_kernels.moe import Limit, moe_experts
from disagg_kernels.operation import Operation
from disagg_kernels.quantized import quantised_experts
from disagg_kernels.quantized.matrix import Quantized

_NAMES, _NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


def load_experts(
    scope: Scope, count: int, hidden: int, width: int, limit: Limit, active: int
) -> Callable[..., Tensor]:
    """A function of x, the `active` chosen experts, their weights and `addend`."""
    share = scope.ranks.share(width, "channels of each expert")
    gate, up, down = _NUMBERED if scope.has("0.w1") else _NAMES
    first = _stacked(scope, count, (gate, up), share, hidden)
    second = _stacked(scope, count, (down,), hidden, share)
    op: Operation[..., Tensor] = moe_experts
    traits: dict[str, object] = dict(weights=(first, second), active=active, limit=limit)
    if isinstance(first, Quantized) and isinstance(second, Quantized):
        op = quantised_experts
        traits["four_bit"] = first.four_bit and second.four_bit
    elif type(first) is not type(second):
        raise _unlike(scope, 0, down)
    mix, choice = scope.bind(op, **traits), scope.kernels.choose(op, dtype=scope.dtype, **traits)
    first, second = (op.arranged(choice.backend, matrix) for matrix in (first, second))
    return partial(mix, gate_up=first, down=second, limit=limit)


def _stacked(
    scope: Scope, count: int, names: Sequence[str], rows: int | Share, columns: int | Share
) -> Tensor | Quantized:
    """[count, the named matrices' rows, columns], filled an expert at a time."""

    def load(expert: int) -> Tensor | Quantized:
        pieces = [scope.matrix(f"{expert}.{name}", rows, columns) for name in names]
        if not can_merge(pieces[0], pieces[-1]):
            raise _unlike(scope, expert, names[-1])
        return merged(pieces)

    first = load(0)
    stacks = [x.new_empty(count, *x.shape) for x in _tensors(first)]
    for expert in range(0 if stacks[0].is_meta else count):  # a dry run needs only the shapes
        matrix = load(expert) if expert else first
        if _layout(matrix) != _layout(first):
            raise _unlike(scope, expert, names[0])
        for stack, tensor in zip(stacks, _tensors(matrix), strict=True):
            stack[expert] = tensor
    if isinstance(first, Quantized):
        return Quantized(stacks[0], stacks[1], first.block)
    return stacks[0]


def _tensors(matrix: Tensor | Quantized) -> tuple[Tensor, ...]:
    return matrix[:2] if isinstance(matrix, Quantized) else (matrix,)


def _layout(matrix: Tensor | Quantized) -> object:
    return (matrix.four_bit, matrix.block) if isinstance(matrix, Quantized) else None


def _unlike(scope: Scope, expert: int, name: str) -> ModelError:
    return ModelError(
        f"{scope.prefix}{expert}.{name} is not quantized as the layer's other experts are, "
        "which is not implemented"
    )
