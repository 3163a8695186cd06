"""An operation is one checked entry point in front of interchangeable backends."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")
W = TypeVar("W")

# A backend's form of an operation, as the entry point receives it.
Form = Callable[..., Any]


class Operation(Generic[P, R]):
    def __init__(self, entry: Callable[Concatenate[Form, P], R], modules: dict[str, str]) -> None:
        self.name = entry.__name__
        self.backends = tuple(modules)
        self._entry = entry
        self._modules = modules

    def on(self, backend: str) -> Callable[P, R]:
        return partial(self._entry, getattr(self._module(backend), self.name))

    def obstacle(self, backend: str, traits: Mapping[str, Any]) -> str | None:
        """Why the backend cannot serve a layer with these traits. A backend with limits declares
        them as a function `obstacle` in its module, of the traits that they depend on."""
        try:
            declared = getattr(self._module(backend), "obstacle", None)
        except ImportError as error:
            return f"it cannot be imported: {' '.join(str(error).split())}"
        if declared is None:
            return None
        needed = inspect.signature(declared).parameters
        if needed.keys() - traits.keys():
            return "no layer has described its shapes"
        return declared(**{name: traits[name] for name in needed})

    def caveat(self, backend: str) -> str | None:
        """What the backend leaves to another, which its module states as `CAVEAT`."""
        return getattr(self._module(backend), "CAVEAT", None)

    def arranged(self, backend: str, weights: W) -> W:
        """The weights in the backend's layout, if its module has a function `arrange`."""
        arrange = getattr(self._module(backend), "arrange", None)
        return arrange(weights) if arrange else weights

    def _module(self, backend: str) -> ModuleType:
        """The backend's module, imported late so that none loads where it cannot run."""
        return importlib.import_module(f"{self._entry.__module__}.{self._modules[backend]}")


def operation(**modules: str) -> Callable[[Callable[Concatenate[Form, P], R]], Operation[P, R]]:
    """Declare an entry point. `modules` names, fastest first, the sibling module in which each
    backend keeps a function of the same name; `reference` is always there, and last."""
    return lambda entry: Operation(entry, {**modules, "reference": "reference"})


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def require_shape(name: str, tensor: Tensor, *shape: int) -> None:
    """Checks the shape, and that the last axis is contiguous, as every kernel assumes."""
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected {shape}")
    if tensor.stride()[-1] != 1 and shape[-1] > 1 and tensor.numel():
        raise ValueError(f"the last axis of {name} must be contiguous")


def require_dense(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape or not tensor.is_contiguous():
        require_shape(name, tensor, *shape)
        raise ValueError(f"{name} must be contiguous")


def require_packed_heads(name: str, tensor: Tensor, tokens: int, heads: int, width: int) -> None:
    """Checks that heads are adjacent. Tokens may have any stride, as in a merged projection."""
    require_shape(name, tensor, tokens, heads, width)
    if heads > 1 and tensor.stride(1) != width:
        raise ValueError(f"the heads of {name} must be adjacent")
