"""Builds the Hopper KDA kernel for a CPU, on emulated instructions."""

import ctypes
import functools
import platform
import subprocess
import tempfile
from pathlib import Path

from disagg_kernels.kda import hopper

ENTRY = f"""
extern "C" bool launch(int x, int y, int z, const Arguments* a) {{
  return run_grid(x, y, z, {hopper.THREADS}, [a] {{ kda_prefill(*a); }});
}}
"""


@functools.cache
def emulated_kernel(bounded, device):
    source = Path(__file__).with_name("emulated.h").read_text() + hopper.source(bounded) + ENTRY
    flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC"]
    flags += ["-mf16c"] * (platform.machine() == "x86_64")
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/kernel.so"
        subprocess.run(
            ["g++", *flags, "-xc++", "-", "-o", built], input=source.encode(), check=True
        )
        library = ctypes.CDLL(built)
    library.launch.restype = ctypes.c_bool

    def launch(grid, arguments):
        assert library.launch(*grid, ctypes.byref(arguments)), "the kernel deadlocked"

    return launch
