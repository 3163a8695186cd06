"""Process-wide tuning of a worker: OpenMP, malloc, the GIL and garbage collection."""

import ctypes
import gc
import os
import sys

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def prepare_process() -> None:
    """Sets what must be set before torch is imported."""
    # Idle OpenMP threads spin for milliseconds by default, on cores that the other role needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "500")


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
