"""Programmatic dependent launch (PDL) of Triton kernels, from compute capability 9.0.

A kernel that is launched `with_pdl` may start while earlier ones still run. Until its `pdl_wait`,
it may read only weights, and may neither write nor return.
"""

from functools import cache, partial
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def pdl_wait():
    """Lets the next kernel start, and waits until the earlier ones have ended."""
    if _COMPILED:
        if cuda_capability_geq(9):
            gdc_launch_dependents()
            gdc_wait()


class with_pdl:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Any:
        return partial(self._kernel[grid], launch_pdl=True) if _has_pdl() else self._kernel[grid]


@cache
def _has_pdl() -> bool:
    return bool(_COMPILED and cuda_capability_geq(9))
