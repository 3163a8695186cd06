"""Runs the Hopper kernels: on an H100, and without one, on emulated instructions."""

import ctypes
import functools
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from disagg_kernels import backends, cuda_program
from disagg_kernels.backends import Kernels


def hopper_kernels(device, monkeypatch, *operations):
    """The reference backend, but for these operations."""
    if device.type == "cpu":
        if not shutil.which("g++"):
            pytest.skip("the emulation needs g++")
        monkeypatch.setattr(cuda_program, "_loaded", _emulated)
        monkeypatch.setattr(cuda_program, "_encoded", cuda_program.TensorMap)
        monkeypatch.setattr(cuda_program, "_resident_clusters", lambda program, device: 2)
        monkeypatch.setattr(backends, "obstacle", lambda backend, device: None)
    elif reason := backends.obstacle("hopper", device):
        pytest.skip(reason)
    return Kernels(device, "reference", dict.fromkeys(operations, "hopper"))


@functools.cache
def _emulated(program, device):
    members = dict(program.constants).get("CLUSTER", 1)
    entry = f"""extern "C" bool launch(int x, int y, int z, const Arguments* a) {{
      return run_grid(x, y, z, THREADS, {members}, [a] {{ {program.name}(*a); }});
    }}"""
    source = Path(__file__).with_name("emulated.h").read_text() + program.source() + entry
    flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-fno-gnu-unique"]
    flags += ["-fvisibility-inlines-hidden"] + ["-mf16c"] * (platform.machine() == "x86_64")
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
