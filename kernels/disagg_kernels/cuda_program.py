"""A CUDA C++ kernel for Hopper, described by its source files and compiled at its first launch."""

import ctypes
from functools import cache, lru_cache
from importlib.resources import files
from math import gcd
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from disagg_kernels.nvrtc import CudaKernel

Grid = tuple[int, int, int]
TensorMap = ctypes.c_uint64 * 16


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

    def load(self, device: torch.device) -> None:
        """Compiles it now, ahead of its first launch."""
        _loaded(self, device)

    def resident_clusters(self, device: torch.device) -> int:
        """How many clusters of CLUSTER blocks run at once. It differs between GPUs of one model."""
        return _resident_clusters(self, device)

    def launch(self, device: torch.device, grid: Grid, arguments: ctypes.Structure) -> None:
        _loaded(self, device)(grid, arguments)


def struct(
    pointers: str, int64s: str = "", ints: str = "", floats: str = "", *, maps: str = ""
) -> type:
    """The host's side of an `Arguments` that has these fields: the maps, then the rest in order."""
    kinds = TensorMap, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_float
    groups = zip((maps, pointers, int64s, ints, floats), kinds, strict=True)
    fields: list[tuple[str, Any]] = [(n, kind) for names, kind in groups for n in names.split()]
    if maps:  # which are aligned to 64 bytes, as the struct's size then is
        fields.append(("padding", ctypes.c_byte * 64))
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


def tensor_map(x: Tensor, box_rows: int) -> ctypes.Array[ctypes.c_uint64]:
    """Describes x [rows, ...] to the TMA as a matrix, each row from its first element to its last.
    A box is `box_rows` rows of 128 bytes."""
    return _encoded(x.data_ptr(), x.itemsize, *_as_matrix(x.shape, x.stride()), box_rows)


def addresses(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def aligned(*tensors: Tensor) -> bool:
    """Whether every row starts on 16 bytes."""
    return not any(
        gcd(x.data_ptr(), gcd(*x.stride()[:-1]) * x.itemsize) % 16 and x.numel() for x in tensors
    )


def refuse_if(obstacle: str | None) -> None:
    if obstacle:
        raise ValueError(f"the hopper backend cannot serve this call: {obstacle}")


def _read(path: str) -> str:
    return (files("disagg_kernels") / path).read_text()


@cache
def _loaded(program: CudaProgram, device: torch.device) -> "CudaKernel":
    from disagg_kernels.nvrtc import CudaKernel  # a CPU build of PyTorch lacks its bindings

    source = _read("hopper.cuh") + program.source()
    return CudaKernel(source, program.name, program.threads, program.shared_bytes)


@cache
def _resident_clusters(program: CudaProgram, device: torch.device) -> int:
    return _loaded(program, device).resident_clusters(dict(program.constants)["CLUSTER"])


@lru_cache(4096)
def _as_matrix(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int, int]:
    """Rows, columns, and the rows' stride."""
    columns = 1 + sum((n - 1) * stride for n, stride in zip(shape[1:], strides[1:], strict=True))
    return shape[0], columns, strides[0]


@lru_cache(4096)
def _encoded(*layout: int) -> ctypes.Array[ctypes.c_uint64]:
    from disagg_kernels.nvrtc import encode_tensor_map

    return TensorMap.from_buffer_copy(encode_tensor_map(*layout))
