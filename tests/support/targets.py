"""Makes the kernels and Triton take every device for some GPU."""

import sys
from contextlib import contextmanager
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from disagg_kernels import targets

CHOOSERS = "target_of", "e4m3_of", "tables_for", "_tiling", "_tilings", "_stages", "_has_pdl"


class Driver:
    def __init__(self, name):
        rocm = name.startswith("gfx")
        self._target = GPUTarget("hip", name, 64) if rocm else GPUTarget("cuda", int(name[3:]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self._target

    def get_benchmarker(self):
        return lambda launch, quantiles: [1.0] * len(quantiles)  # so that tuning takes the first


@contextmanager
def pretending(name):
    _forget()
    try:
        with (
            mock.patch.object(targets, "_name_of", lambda device: name),
            mock.patch.object(triton.runtime.driver, "_active", Driver(name)),
        ):
            yield targets.Target(name)
    finally:
        _forget()


def _forget():
    """What was chosen once for each device."""
    for name, module in list(sys.modules.items()):
        if name.startswith("disagg_kernels."):
            for chooser in CHOOSERS:
                if hasattr(module, chooser):
                    getattr(module, chooser).cache_clear()
