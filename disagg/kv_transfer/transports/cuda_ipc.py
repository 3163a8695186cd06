"""CUDA IPC: maps another process's GPU memory. It needs cuda-bindings; failures are OSErrors."""

import contextlib
import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from disagg.v1.worker_pb2 import CudaIpc

_HANDLE_BYTES = 64


class _DriverMemory:
    """Memory from the driver itself, which a tensor can wrap and keep alive."""

    def __init__(self, nbytes: int) -> None:
        try:
            (address,) = _call(driver.cuMemAlloc, nbytes)
        except OSError as error:
            raise torch.OutOfMemoryError(f"{error}; less than {nbytes >> 20} MiB is free") from None
        weakref.finalize(self, _call, driver.cuMemFree, address).atexit = False
        data = int(address), False
        self.__cuda_array_interface__ = dict(shape=(nbytes,), typestr="|u1", data=data, version=2)


def exportable_memory(nbytes: int, device: torch.device) -> Tensor:
    """Memory that has an IPC handle. PyTorch's has none with `expandable_segments` or the
    cudaMallocAsync backend, so it then comes from the driver."""
    with contextlib.suppress(OSError):
        export(memory := torch.empty(nbytes, dtype=torch.uint8, device=device))
        return memory
    del memory
    torch.cuda.empty_cache()
    return torch.as_tensor(_DriverMemory(nbytes), device=device)


def export(memory: Tensor) -> CudaIpc:
    base, _ = _call(driver.cuMemGetAddressRange, memory.data_ptr())
    (handle,) = _call(driver.cuIpcGetMemHandle, base)
    content = ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)
    return CudaIpc(handle=content, offset=memory.data_ptr() - int(base))


def map_peer(exported: CudaIpc, nbytes: int) -> tuple[int, Callable[[], None]]:
    """Returns the memory's address here, and how to unmap it. Until then it outlives its owner."""
    if len(exported.handle) != _HANDLE_BYTES:
        raise OSError("that is no CUDA IPC handle")
    handle = driver.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), exported.handle, _HANDLE_BYTES)
    flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
    (base,) = _call(driver.cuIpcOpenMemHandle, handle, flags)

    def unmap() -> None:
        _call(driver.cuIpcCloseMemHandle, base)

    if _call(driver.cuMemGetAddressRange, base)[1] < exported.offset + nbytes:
        unmap()
        raise OSError("the mapped memory is smaller than the sender's pool")
    return int(base) + exported.offset, unmap


def _call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> list[Any]:
    torch.cuda.current_stream().query()  # gives a new thread PyTorch's context
    status, *results = function(*arguments)
    if status:
        raise OSError(f"{function.__name__}: {status!r}")
    return results
