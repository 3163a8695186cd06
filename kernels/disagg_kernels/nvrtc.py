"""Compiles and launches CUDA C++ through NVRTC.

PyTorch's CUDA builds bring NVRTC and its bindings,
so installing needs no compiler.
"""

import ctypes
import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from triton.runtime.cache import get_cache_manager


def compile_cubin(source: str, architecture: str) -> bytes:
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC failed:\n{log.decode()}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(source: str, architecture: str) -> bytes:
    """Compiles the source, or reads its cubin from Triton's disk cache."""
    key = hashlib.sha256(f"{nvrtc.nvrtcVersion()} {architecture} {source}".encode()).hexdigest()
    cache, name = get_cache_manager(key), "kernel.cubin"
    path = cache.get_file(name) or cache.put(compile_cubin(source, architecture), name)
    return Path(path).read_bytes()


class CudaKernel:
    """A kernel whose one parameter is a struct, loaded on the current device."""

    def __init__(self, source: str, name: str, threads: int, shared_bytes: int) -> None:
        self._threads, self._shared_bytes = threads, shared_bytes
        self._device = torch.cuda.current_device()
        module = _checked(driver.cuModuleLoadData(cached_cubin(source, "sm_90a")))
        self._function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))

    def resident_clusters(self, blocks: int) -> int:
        """Of a kernel that declares clusters of so many blocks."""
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
        config.sharedMemBytes = self._shared_bytes
        return _checked(driver.cuOccupancyMaxActiveClusters(self._function, config))

    def __call__(self, grid: tuple[int, int, int], arguments: ctypes.Structure) -> None:
        parameters = ctypes.c_void_p(ctypes.addressof(arguments))
        stream = torch._C._cuda_getCurrentRawStream(self._device)  # a Stream takes 5 us to make
        config = _launch_config(grid, self._threads, self._shared_bytes, stream)
        _checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(parameters), 0))


@lru_cache(4096)
def _launch_config(grid: tuple[int, int, int], threads: int, shared_bytes: int, stream: int) -> Any:
    """With programmatic dependent launch, so every kernel must call `pdl_wait`."""
    config, early = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = [early], 1
    return config


def encode_tensor_map(
    address: int, itemsize: int, rows: int, columns: int, stride: int, box_rows: int
) -> bytes:
    """A TMA descriptor of a matrix, for boxes whose rows are 128 bytes and swizzled."""
    kinds, wide, narrow = driver.CUtensorMapDataType, driver.cuuint64_t, driver.cuuint32_t
    kind = {1: kinds.CU_TENSOR_MAP_DATA_TYPE_UINT8, 2: kinds.CU_TENSOR_MAP_DATA_TYPE_UINT16}
    encoded = _checked(
        driver.cuTensorMapEncodeTiled(
            kind[itemsize], 2, address, [wide(columns), wide(rows)], [wide(stride * itemsize)],
            [narrow(128 // itemsize), narrow(box_rows)], [narrow(1), narrow(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )  # fmt: skip
    return ctypes.string_at(encoded.getPtr(), 128)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"CUDA call failed: {result[0]!r}")
    return result[-1]
