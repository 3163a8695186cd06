"""Settings of a whole worker process, made once its model is loaded."""

import ctypes
import gc
import sys

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def tune_process() -> None:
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
