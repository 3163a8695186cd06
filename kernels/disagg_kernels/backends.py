"""Chooses a backend for every operation, once, and remembers why."""

import importlib.util
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from disagg_kernels import (
    aiter_install,
    attention,
    attention_residuals,
    conv,
    host_cache,
    hyper_connections,
    indexer,
    kda,
    mla,
    moe,
    norm,
    quantised,
    rope,
    sampling,
)
from disagg_kernels.operation import Operation, P, R, W
from disagg_kernels.targets import target_of
from disagg_kernels.traits import Traits, summary

_NVIDIA_ONLY = "hopper", "cudnn"
_BOUND_BY_LAYERS = (
    kda.kda_prefill,
    kda.kda_decode,
    attention.gqa_prefill,
    mla.dense_mla_prefill,
    mla.dense_mla_decode,
    mla.sparse_mla,
    indexer.index_select,
    host_cache.hot_place,
    host_cache.hot_fetch,
    attention_residuals.depth_read,
    quantised.quantised_linear,
    quantised.quantised_experts,
    sampling.pick_tokens,
)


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
    """Every operation, bound to its backend. `overrides` maps an operation's name to one.

    A layer calls `bind` as it is built, with the traits on which a backend's ability depends.
    The backend `aiter` means AITER wherever it can serve, and Triton for the rest.
    """

    def __init__(
        self,
        device: torch.device,
        backend: str = "auto",
        overrides: Mapping[str, str] | None = None,
    ) -> None:
        self.choices: dict[str, Choice] = {}
        self._bindings: dict[tuple[str, str], Binding] = {}
        self.device, self._backend, self._overrides = device, backend, overrides or {}
        if "aiter" in (backend, *self._overrides.values()) and (why := obstacle("aiter", device)):
            raise BackendError(f"backend aiter cannot serve: {why}. {aiter_install.HOW_TO_INSTALL}")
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
        self.hyper_read = bind(hyper_connections.hyper_read)
        self.hyper_write = bind(hyper_connections.hyper_write)
        names = sorted([*self.choices, *(op.name for op in _BOUND_BY_LAYERS)])
        if unknown := self._overrides.keys() - names:
            message = f"unknown kernel operation {min(unknown)!r}; there are: {', '.join(names)}"
            raise BackendError(message)

    def bind(self, op: Operation[P, R], **traits: Any) -> Callable[P, R]:
        """The attribute of the operation's name, if there is one, follows the latest choice."""
        asked = self._overrides.get(op.name, self._backend)
        # An adapter is held to an override once a layer has said what it needs.
        known = {**traits, "target": target_of(self.device)}
        strict = op.name in self._overrides and (traits or "aiter" not in op.backends)
        if asked == "aiter" and not strict:
            choice = _aiter_or_triton(op, self.device, known)
        else:
            choice = _choose(op, asked, self.device, known)
        if caveat := op.caveat(choice.backend):
            choice = choice._replace(reason=f"{choice.reason}; {caveat}")
        self.choices[op.name], bound = choice, op.on(choice.backend)
        if traits:
            self._bindings.setdefault((op.name, summary(traits)), Binding(op, traits, choice))
        if hasattr(self, op.name):
            setattr(self, op.name, bound)
        return bound

    def arranged(self, op: Operation[P, R], weights: W) -> W:
        """For the backend to which the operation was last bound."""
        return op.arranged(self.choices[op.name].backend, weights)

    def take_bindings(self) -> list[Binding]:
        """The distinct ones so far. They are given away, because their traits hold weights."""
        bindings, self._bindings = list(self._bindings.values()), {}
        return bindings

    def require_fp8(self, what: str) -> None:
        if self._backend != "reference" and (reason := target_of(self.device).fp8_obstacle):
            raise BackendError(f"{what}: {reason}")

    def uses(self, backend: str) -> bool:
        return any(choice.backend == backend for choice in self.choices.values())

    def describe(self) -> list[str]:
        """One line for each distinct choice, for the start-up log."""
        names: dict[Choice, list[str]] = {}
        of_layers = ((binding.op.name, binding.choice) for binding in self._bindings.values())
        for name, choice in dict.fromkeys([*self.choices.items(), *of_layers]):
            names.setdefault(choice, []).append(name)
        return [f"{c.backend} ({c.reason}): {', '.join(ops)}" for c, ops in names.items()]


def _choose(op: Operation[P, R], asked: str, device: torch.device, traits: Traits) -> Choice:
    """`asked` is auto, or a backend that must serve."""
    if asked == "auto" and device.type == "cpu":
        return Choice("reference", "the device is a CPU")
    if asked == "auto":
        foreign = _NVIDIA_ONLY if target_of(device).rocm else ("aiter",)
        return _first_able(op, [b for b in op.backends if b not in foreign], device, traits)
    if asked not in op.backends:
        raise BackendError(f"{op.name} has no backend {asked!r}: {', '.join(op.backends)}")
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
