"""Process-wide set-up of a rank: variables, open files, malloc, the GIL and garbage collection."""

import ctypes
import gc
import importlib
import os
import sys
from collections.abc import Mapping

from disagg.common.descriptors import raise_descriptor_limit

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3

# The variables of the collective and transport libraries, and of PyTorch's allocator.
_FORWARDED = (
    *("NCCL_", "RCCL_", "OFI_NCCL_", "GLOO_", "NVSHMEM_", "NIXL_", "UCX_", "FI_", "HSA_"),
    *("TORCH_NCCL_", "TORCH_SYMM_MEM_", "TORCH_DISTRIBUTED_", "PYTORCH_"),
    *("CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING"),
)


def forwarded_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The command's variables that every rank gets, even from a Ray that was started earlier."""
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(_FORWARDED) and name != "NCCL_HOSTID"  # which would make all nodes one
    }


def prepare_process(variables: Mapping[str, str]) -> None:
    """Sets what must be set before torch is imported."""
    os.environ.update(variables)
    raise_descriptor_limit()  # the disk tier reads hundreds of files at once
    # Idle OpenMP threads spin for milliseconds by default, on cores that the other role needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "500")


def import_worker() -> None:
    """Imports the worker, and so torch. The garbage collector would add a quarter to that time."""
    gc.disable()
    try:
        importlib.import_module("disagg.worker.server")
        gc.freeze()
    finally:
        gc.enable()


def tune_process() -> None:
    """Tunes the process for serving, once the model is loaded."""
    # By default glibc gives each frame's memory back to the kernel, and faults it in again.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_TOP_PAD, 64 << 20)
    # The engine's thread gives up the GIL at every launch, and should not wait 5 ms to get it back.
    sys.setswitchinterval(0.0005)
    # A full collection would walk all that PyTorch has imported, in the middle of a step.
    gc.collect()
    gc.freeze()
