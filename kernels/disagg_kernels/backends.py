"""Backend selection: binds each layer's operations to the fastest backend that can serve it."""

import importlib.util
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from disagg_kernels import (
    aiter_install,
    attention,
    attention_residuals,
    conv,
    gemv,
    host_cache,
    hyper_connections,
    indexer,
    kda,
    mla,
    moe,
    norm,
    quantized,
    rope,
    sampling,
)
from disagg_kernels.operation import Operation, P, R
from disagg_kernels.targets import target_of
from disagg_kernels.traits import Traits, summary

_NVIDIA_ONLY = "hopper", "cudnn"
_PACKAGES = (
    attention, attention_residuals, conv, gemv, host_cache, hyper_connections, indexer, kda, mla,
    moe, norm, quantized, rope, sampling,
)  # fmt: skip
OPERATIONS: dict[str, Operation[..., Any]] = {
    op.name: op for package in _PACKAGES for op in vars(package).values() if type(op) is Operation
}


class BackendError(ValueError):
    """A backend was asked for and cannot serve."""


class Choice(NamedTuple):
    backend: str
    reason: str


class Binding(NamedTuple):
    """One kind of layer's use of an operation."""

    op: Operation[..., Any]
    traits: Traits
    choice: Choice


def obstacle(backend: str, device: torch.device) -> str | None:
    """Why `backend` cannot run on `device`, or None if it can."""
    if backend == "reference":
        return None
    if backend == "aiter" and (reason := aiter_install.obstacle(target_of(device))):
        return reason
    try:
        import triton
    except ImportError:
        return "Triton is not installed"
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        return "it needs a GPU"
    # cuDNN's attention has been measured nowhere else.
    if backend in _NVIDIA_ONLY and target_of(device).name != "sm_90":
        return "it needs an H100 or H200"
    if backend == "hopper" and not all(map(importlib.util.find_spec, ("cuda", "cuda.bindings"))):
        return "cuda-bindings is not installed"
    return None


class Kernels:
    """Binds operations to backends. `overrides` maps an operation's name to a backend.

    A layer calls `bind` as it is built, with its own traits, and keeps the result. The backend
    `aiter` means AITER wherever it can serve, and Triton for the rest.
    """

    def __init__(
        self,
        device: torch.device,
        backend: str = "auto",
        overrides: Mapping[str, str] | None = None,
    ) -> None:
        self._bindings: dict[tuple[str, str], Binding] = {}
        self._chosen: dict[tuple[str, Choice], None] = {}
        self.device, self._backend, self._overrides = device, backend, overrides or {}
        if "aiter" in (backend, *self._overrides.values()) and (why := obstacle("aiter", device)):
            raise BackendError(f"backend aiter cannot serve: {why}. {aiter_install.HOW_TO_INSTALL}")
        for name, asked in self._overrides.items():
            if name not in OPERATIONS:
                known = ", ".join(sorted(OPERATIONS))
                raise BackendError(f"unknown kernel operation {name!r}; there are: {known}")
            if asked != "auto":
                _check_exists(OPERATIONS[name], asked)

    def choose(self, op: Operation[P, R], **traits: Any) -> Choice:
        """The backend for a layer with these traits, and why."""
        known = {**traits, "target": target_of(self.device)}
        if self._backend == "aiter" and op.name not in self._overrides:
            choice = _aiter_or_triton(op, self.device, known)
        else:
            choice = _choose(op, self._overrides.get(op.name, self._backend), self.device, known)
        caveat = op.caveat(choice.backend)
        return choice._replace(reason=f"{choice.reason}; {caveat}") if caveat else choice

    def bind(self, op: Operation[P, R], **traits: Any) -> Callable[P, R]:
        """The operation on the backend that `choose` gives. The self-check gets its traits."""
        choice = self.choose(op, **traits)
        self._chosen[op.name, choice] = None
        if traits:
            self._bindings.setdefault((op.name, summary(traits)), Binding(op, traits, choice))
        return op.on(choice.backend)

    def offer(self, op: Operation[P, R], **traits: Any) -> Callable[P, R] | None:
        """As `bind`, for an operation that a layer can do without. Unless a backend was asked for
        by the operation's name, it is bound only where its fastest can serve."""
        if self._overrides.get(op.name, "auto") == "auto":
            fastest, wanted = op.backends[0], self._overrides.get(op.name, self._backend)
            if wanted not in ("auto", fastest) or obstacle(fastest, self.device):
                return None
            if op.obstacle(fastest, traits):
                return None
        return self.bind(op, **traits)

    def take_bindings(self) -> list[Binding]:
        """The distinct ones so far. They are given away, because their traits hold weights."""
        bindings, self._bindings = list(self._bindings.values()), {}
        return bindings

    def require_fp8(self, what: str) -> None:
        if self._backend != "reference" and (reason := target_of(self.device).fp8_obstacle):
            raise BackendError(f"{what}: {reason}")

    def uses(self, backend: str) -> bool:
        """Whether any layer has an operation on this backend."""
        return any(choice.backend == backend for _, choice in self._chosen)

    def describe(self) -> list[str]:
        """One line for each distinct choice, for the start-up log."""
        names: dict[Choice, list[str]] = {}
        for name, choice in self._chosen:
            names.setdefault(choice, []).append(name)
        return [f"{c.backend} ({c.reason}): {', '.join(ops)}" for c, ops in names.items()]


def _check_exists(op: Operation[P, R], backend: str) -> None:
    if backend not in op.backends:
        raise BackendError(f"{op.name} has no backend {backend!r}: {', '.join(op.backends)}")


def _choose(op: Operation[P, R], asked: str, device: torch.device, traits: Traits) -> Choice:
    """`asked` is auto, or a backend that must serve."""
    if asked == "auto" and device.type == "cpu":
        return Choice("reference", "the device is a CPU")
    if asked == "auto":
        foreign = _NVIDIA_ONLY if target_of(device).rocm else ("aiter",)
        return _first_able(op, [b for b in op.backends if b not in foreign], device, traits)
    _check_exists(op, asked)
    if reason := obstacle(asked, device) or op.obstacle(asked, traits):
        raise BackendError(f"backend {asked} cannot serve {op.name} on {device.type}: {reason}")
    return Choice(asked, "asked for")


def _aiter_or_triton(op: Operation[P, R], device: torch.device, traits: Traits) -> Choice:
    if "aiter" not in op.backends:
        return _choose(op, "triton", device, traits)._replace(reason="AITER has no adapter")
    return _first_able(op, ["aiter", "triton"], device, traits, "asked for")


def _first_able(
    op: Operation[P, R],
    backends: list[str],
    device: torch.device,
    traits: Traits,
    why_first: str = "the default on a GPU",
) -> Choice:
    passed_over: list[str] = []
    for backend in backends:
        lacking = obstacle(backend, device)
        if not (reason := lacking or op.obstacle(backend, traits)):
            return Choice(backend, "; ".join(passed_over) or why_first)
        if backend == "triton" and not lacking:  # the reference is too slow to choose unasked
            raise BackendError(f"{op.name}: {reason}; --kernel {op.name}=reference runs it, slowly")
        passed_over.append(f"not {backend}: {reason}")
    raise BackendError(f"no backend can serve {op.name}: {'; '.join(passed_over)}")
