"""Chooses a backend for every operation, once, and remembers why."""

import importlib.util
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from disagg_kernels import (
    attention,
    conv,
    depth,
    hyper,
    indexer,
    kda,
    mla,
    moe,
    norm,
    quantised,
    rope,
)
from disagg_kernels.operation import Operation, P, R

_BOUND_BY_LAYERS = (
    kda.kda_prefill,
    kda.kda_decode,
    attention.gqa_prefill,
    mla.dense_mla_prefill,
    mla.dense_mla_decode,
    mla.sparse_mla,
    indexer.index_select,
    depth.depth_read,
    quantised.quantised_linear,
    quantised.quantised_experts,
)


class BackendError(ValueError):
    """A backend was asked for and cannot serve."""


class Choice(NamedTuple):
    backend: str
    reason: str


def obstacle(backend: str, device: torch.device) -> str | None:
    """Why `backend` cannot run on `device`, or None if it can."""
    if backend == "reference":
        return None
    try:
        import triton
    except ImportError:
        return "Triton is not installed"
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        return "it needs a GPU"
    if backend in ("hopper", "cudnn"):  # cuDNN's attention has been measured nowhere else
        nvidia = device.type == "cuda" and torch.version.cuda
        if not nvidia or torch.cuda.get_device_capability(device) != (9, 0):
            return "it needs an H100 or H200"
    if backend == "hopper" and not all(map(importlib.util.find_spec, ("cuda", "cuda.bindings"))):
        return "cuda-bindings is not installed"
    return None


class Kernels:
    """Every operation, bound to its backend. `overrides` maps an operation's name to one.

    Where a backend's ability depends on the layer, the layer calls `bind` as it is built.
    """

    def __init__(
        self,
        device: torch.device,
        backend: str = "auto",
        overrides: Mapping[str, str] | None = None,
    ) -> None:
        self.choices: dict[str, Choice] = {}
        self._device, self._backend, self._overrides = device, backend, overrides or {}
        bind = self.bind
        self.conv = bind(conv.conv)
        self.rms_norm = bind(norm.rms_norm)
        self.gated_norm = bind(norm.gated_norm)
        self.rope = bind(rope.rope)
        self.rope_cache_write = bind(rope.rope_cache_write)
        self.gqa_cache_write = bind(rope.gqa_cache_write)
        self.gqa_decode = bind(attention.gqa_decode)
        self.index_cache_write = bind(indexer.index_cache_write)
        self.swiglu = bind(moe.swiglu)
        self.moe_route = bind(moe.moe_route)
        self.moe_experts = bind(moe.moe_experts)
        self.hyper_read = bind(hyper.hyper_read)
        self.hyper_write = bind(hyper.hyper_write)
        names = sorted([*self.choices, *(op.name for op in _BOUND_BY_LAYERS)])
        if unknown := self._overrides.keys() - names:
            message = f"unknown kernel operation {min(unknown)!r}; there are: {', '.join(names)}"
            raise BackendError(message)

    def bind(self, op: Operation[P, R], **traits: Any) -> Callable[P, R]:
        asked = self._overrides.get(op.name, self._backend)
        self.choices[op.name] = _choose(op, asked, self._device, traits)
        return op.on(self.choices[op.name].backend)

    def uses(self, backend: str) -> bool:
        return any(choice.backend == backend for choice in self.choices.values())

    def describe(self) -> list[str]:
        """One line for each distinct choice, for the start-up log."""
        names: dict[Choice, list[str]] = {}
        for name, choice in self.choices.items():
            names.setdefault(choice, []).append(name)
        return [f"{c.backend} ({c.reason}): {', '.join(ops)}" for c, ops in names.items()]


def _choose(
    op: Operation[P, R], asked: str, device: torch.device, traits: dict[str, Any]
) -> Choice:
    def why_not(backend: str) -> str | None:
        return obstacle(backend, device) or op.obstacle(backend, traits)

    if asked != "auto":
        if asked not in op.backends:
            raise BackendError(f"{op.name} has no backend {asked!r}: {', '.join(op.backends)}")
        if reason := why_not(asked):
            raise BackendError(f"backend {asked} cannot serve {op.name} on {device.type}: {reason}")
        return Choice(asked, "asked for")
    if device.type == "cpu":
        return Choice("reference", "the device is a CPU")
    passed_over = []
    for backend in op.backends:
        if not (reason := why_not(backend)):
            break
        passed_over.append(f"not {backend}: {reason}")
    return Choice(backend, "; ".join(passed_over) or "the default on a GPU")
