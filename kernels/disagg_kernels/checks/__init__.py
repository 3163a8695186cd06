"""Kernel self-check: compares kernels with their references, at the layers' shapes and formats.

An operation's *probe* is the function of its name in one of the modules here. It takes the
operation, a `Draw` and the traits that it names, and returns what the call gave or changed.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from disagg_kernels.backends import Binding, obstacle
from disagg_kernels.checks import (
    attention,
    caches,
    copy,
    gemv,
    host_cache,
    kda,
    mlp,
    residuals,
    sampling,
)
from disagg_kernels.checks.draw import FEW, Draw
from disagg_kernels.packing import E4M3, E4M3_MAX
from disagg_kernels.rounding import Activations, Rounded
from disagg_kernels.traits import summary

# Tokens. The larger fills a block of the cudnn backend. A product has a tiling for each of several
# sizes. The interpreter is given only the smallest.
SIZES, PRODUCT_SIZES = (FEW, 2048), (FEW, 50, 100, 250, 1000, 2048)
# Relative errors. In 16 bits the tests allow a kernel half as much from the exact result, and its
# reference too. Sums in fp32 are far longer here than in the tests.
LIMITS = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 4e-3}
# Inputs rounded to e4m3 cost a product 2.7%. An expert's gate, up and activation each bear that.
ROUNDED_LIMITS = {"quantised_linear": 0.05, "quantised_mlp": 0.09, "quantised_experts": 0.09}
_CACHE_WRITES = "rope_cache_write", "gqa_cache_write", "index_cache_write"


class Finding(NamedTuple):
    operation: str
    backend: str
    case: str
    error: float  # at the size where it came nearest to its limit, or passed it furthest
    limit: float
    crash: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        differs = f"differs from its reference by {self.error:.3g} (limit {self.limit:.3g})"
        outcome = f"raised {self.crash}" if self.crash else differs
        return f"kernel {self.operation} on backend {self.backend} {outcome}, with {self.case}"


def check_kernels(
    bindings: Iterable[Binding], device: torch.device, page_size: int, most_tokens: int = SIZES[-1]
) -> Iterator[Finding]:
    """A finding for each binding that is not the reference, then for the KV transfer's copy."""
    checked = [binding for binding in bindings if binding.choice.backend != "reference"]
    for binding in checked:
        sizes = (FEW,) if device.type == "cpu" else sizes_of(binding, most_tokens)
        yield check_binding(binding, device, page_size, sizes)
    if (checked or device.type != "cpu") and not obstacle("triton", device):
        yield _found("copy", "triton", "runs of any alignment", 0, lambda: copy.copied(device))


def sizes_of(binding: Binding, most_tokens: int = SIZES[-1]) -> list[int]:
    sizes = PRODUCT_SIZES if "weights" in binding.traits else SIZES
    return sorted({max(FEW, min(size, most_tokens)) for size in sizes})


def check_binding(
    binding: Binding, device: torch.device, page_size: int, sizes: Sequence[int]
) -> Finding:
    def at(tokens: int) -> Finding:
        def both() -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            actual = probe(binding, binding.choice.backend, device, page_size, tokens)
            with sdpa_kernel(SDPBackend.MATH):  # the others plan for each shape, and round more
                return actual, probe(binding, "reference", device, page_size, tokens)

        names = binding.op.name, binding.choice.backend, summary(binding.traits)
        return _found(*names, _limit(binding, tokens), both)

    return max(map(at, sizes), key=lambda finding: finding.error / (finding.limit or 1e-9))


@torch.inference_mode()
def probe(
    binding: Binding, backend: str, device: torch.device, page_size: int, tokens: int
) -> Sequence[Tensor]:
    """Runs a binding's probe on one backend. Every backend gets the same inputs."""
    op, traits, _ = binding
    modules = attention, caches, gemv, host_cache, kda, mlp, residuals, sampling
    function = next(getattr(module, op.name) for module in modules if hasattr(module, op.name))
    named = {k: v for k, v in traits.items() if k in inspect.signature(function).parameters}
    draw = Draw(device, traits["dtype"], page_size, tokens, lambda w: op.arranged(backend, w))
    return function(op.on(backend), draw, **named)


def difference(actual: Activations, expected: Tensor) -> float:
    """The relative error. Integers must be equal, and so must the places that hold no number."""
    if isinstance(actual, Rounded):
        return _beyond_rounding(actual, expected.flatten(1))
    if actual.shape != expected.shape:
        return math.inf
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    actual, expected = actual.float(), expected.float()
    blank = ~expected.isfinite()
    if not torch.equal(~actual.isfinite(), blank):
        return math.inf
    gap, size = (x.masked_fill(blank, 0).norm() for x in (actual - expected, expected))
    error = float(gap / size.clamp_min(1e-30))
    return math.inf if math.isnan(error) else error


def _beyond_rounding(actual: Rounded, expected: Tensor) -> float:
    """The error that is left, once that of rounding the reference itself is taken from it."""
    blocks = expected.float().unflatten(1, (actual.scales.shape[1], -1))
    scales = blocks.abs().amax(2, keepdim=True).clamp_min(1e-20) / E4M3_MAX
    least = difference((blocks / scales).to(E4M3).float() * scales, blocks)
    error = difference(actual.values.float().view_as(blocks) * actual.scales[..., None], blocks)
    unrounded = 0.0 if actual.plain is None else difference(actual.plain, expected)
    return max(unrounded, math.sqrt(abs(error**2 - least**2)))


def _found(name: str, backend: str, case: str, limit: float, both: Callable[[], Any]) -> Finding:
    try:
        error = max(difference(*pair) for pair in zip(*both(), strict=True))
    except torch.OutOfMemoryError:
        raise
    except Exception as crash:  # from a compiler, a driver or AITER: the kernel must be named
        said = " ".join(f"{type(crash).__name__}: {crash}".split())
        return Finding(name, backend, case, math.inf, limit, said[:400])
    return Finding(name, backend, case, error, limit)


def _limit(binding: Binding, tokens: int) -> float:
    name, traits = binding.op.name, binding.traits
    may_round = tokens > FEW or binding.choice.backend == "aiter"
    if (
        name in ROUNDED_LIMITS
        and may_round
        and traits["dtype"].itemsize == 2
        and not traits["four_bit"]
    ):
        return ROUNDED_LIMITS[name]
    narrows = traits.get("scales") or traits.get("stored", traits["dtype"]).itemsize == 1
    if name in _CACHE_WRITES and narrows:  # a last bit may tip a value to its neighbour in e4m3
        return LIMITS[torch.bfloat16]
    if name == "kda_prefill" and traits["dtype"] == torch.float16:  # bf16 has the same operands
        return LIMITS[torch.bfloat16]
    return LIMITS[torch.float32 if name == "moe_route" else traits["dtype"]]
