"""Chooses a backend for every operation, once, and remembers why."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from disagg_kernels import attention, conv, hyper, indexer, kda, mla, moe, norm, rope
from disagg_kernels.operation import Operation, P, R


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
    return None


class Kernels:
    """Every operation, bound to its backend. `overrides` maps an operation's name to one."""

    def __init__(
        self,
        device: torch.device,
        backend: str = "auto",
        overrides: Mapping[str, str] | None = None,
    ) -> None:
        self.choices: dict[str, Choice] = {}
        asked = dict(overrides or {})

        def bind(op: Operation[P, R]) -> Callable[P, R]:
            self.choices[op.name] = _choose(op, asked.pop(op.name, backend), device)
            return op.on(self.choices[op.name].backend)

        self.conv = bind(conv.conv)
        self.kda_prefill = bind(kda.kda_prefill)
        self.kda_decode = bind(kda.kda_decode)
        self.gated_norm = bind(norm.gated_norm)
        self.rope = bind(rope.rope)
        self.rope_cache_write = bind(rope.rope_cache_write)
        self.gqa_cache_write = bind(rope.gqa_cache_write)
        self.gqa_prefill = bind(attention.gqa_prefill)
        self.gqa_decode = bind(attention.gqa_decode)
        self.dense_mla_prefill = bind(mla.dense_mla_prefill)
        self.dense_mla_decode = bind(mla.dense_mla_decode)
        self.sparse_mla = bind(mla.sparse_mla)
        self.index_cache_write = bind(indexer.index_cache_write)
        self.index_select = bind(indexer.index_select)
        self.swiglu = bind(moe.swiglu)
        self.moe_route = bind(moe.moe_route)
        self.moe_experts = bind(moe.moe_experts)
        self.hyper_read = bind(hyper.hyper_read)
        self.hyper_write = bind(hyper.hyper_write)
        if asked:
            raise BackendError(
                f"unknown kernel operation {min(asked)!r}; there are: {', '.join(self.choices)}"
            )

    def describe(self) -> list[str]:
        """One line for each distinct choice, for the start-up log."""
        names: dict[Choice, list[str]] = {}
        for name, choice in self.choices.items():
            names.setdefault(choice, []).append(name)
        return [f"{c.backend} ({c.reason}): {', '.join(ops)}" for c, ops in names.items()]


def _choose(op: Operation[P, R], asked: str, device: torch.device) -> Choice:
    if asked != "auto":
        if asked not in op.backends:
            raise BackendError(f"{op.name} has no backend {asked!r}: {', '.join(op.backends)}")
        if reason := obstacle(asked, device):
            raise BackendError(f"backend {asked} cannot serve {op.name} on {device.type}: {reason}")
        return Choice(asked, "asked for")
    if device.type == "cpu":
        return Choice("reference", "the device is a CPU")
    obstacles = {backend: obstacle(backend, device) for backend in op.backends}
    best = next(backend for backend in op.backends if obstacles[backend] is None)
    passed_over = [f"not {backend}: {why}" for backend, why in obstacles.items() if why]
    return Choice(best, "; ".join(passed_over) or "the fastest here")
