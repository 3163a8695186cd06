"""A CUDA C++ kernel for Hopper, described by its source files and compiled at its first launch."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import torch
from torch import Tensor

Grid = tuple[int, int, int]


class CudaProgram(NamedTuple):
    """A CUDA kernel's sources and launch shape. The kernel takes one struct, `Arguments`."""

    name: str
    sources: tuple[str, ...]  # within this package, joined in order
    threads: int
    shared_bytes: int
    constants: tuple[tuple[str, int], ...] = ()

    def source(self) -> str:
        """All but the instructions of hopper.cuh."""
        constants = ("THREADS", self.threads), ("SHARED_BYTES", self.shared_bytes), *self.constants
        header = "".join(f"constexpr int {name} = {int(value)};\n" for name, value in constants)
        return header + "".join(map(_read, ("hopper_common.cuh", *self.sources)))

    def launch(self, device: torch.device, grid: Grid, arguments: ctypes.Structure) -> None:
        _loaded(self, device)(grid, arguments)


def struct(pointers: str, int64s: str = "", ints: str = "", floats: str = "") -> type:
    """The host's side of an `Arguments` that has these fields, in this order."""
    kinds = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_float
    groups = zip((pointers, int64s, ints, floats), kinds, strict=True)
    fields = [(name, kind) for names, kind in groups for name in names.split()]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


def addresses(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def aligned(*tensors: Tensor) -> bool:
    """Whether every row starts on 16 bytes."""
    return not any(
        x.data_ptr() % 16 or any(stride * x.element_size() % 16 for stride in x.stride()[:-1])
        for x in tensors
        if x.numel()
    )


def refuse_if(obstacle: str | None) -> None:
    if obstacle:
        raise ValueError(f"the hopper backend cannot serve this call: {obstacle}")


def _read(path: str) -> str:
    return (files("disagg_kernels") / path).read_text()


@cache
def _loaded(program: CudaProgram, device: torch.device) -> Callable[[Grid, ctypes.Structure], None]:
    from disagg_kernels.nvrtc import CudaKernel  # a CPU build of PyTorch lacks its bindings

    source = _read("hopper.cuh") + program.source()
    return CudaKernel(source, program.name, program.threads, program.shared_bytes)
