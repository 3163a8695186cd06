"""The gRPC transport's checksummed frames. Each is a valid Frame message, but is encoded by hand:
protobuf would copy the payload twice at each end while holding the GIL."""

import ctypes
from collections.abc import Callable

import numpy as np
import xxhash

from disagg.kv_transfer.errors import TransferError

FRAME_BYTES = 1 << 20  # it stays in a core's cache from its copy to its checksum

_PAYLOAD_TAG, _CHECKSUM_TAG = b"\x22", b"\x19"
_HEAD_BYTES, _TAIL_BYTES = 5, 9

# Gives a bytes object for its maker to fill, which can then be done without the GIL.
_blank_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def read_seed(request: bytes) -> int:
    """A read's checksum seed, so that a frame of another or a corrupted read is refused."""
    return xxhash.xxh3_64_intdigest(request) >> 1


def encode_frame(size: int, fill: Callable[[int], object], seed: int) -> bytes:
    """`fill` writes the payload's `size` bytes at the address that it is given."""
    frame = _blank_bytes(None, _HEAD_BYTES + size + _TAIL_BYTES)
    start = np.frombuffer(frame, np.uint8).ctypes.data + _HEAD_BYTES
    ctypes.memmove(start - _HEAD_BYTES, _head(size), _HEAD_BYTES)
    fill(start)
    tail = _tail(memoryview(frame)[_HEAD_BYTES:-_TAIL_BYTES], seed)
    ctypes.memmove(start + size, tail, _TAIL_BYTES)
    return frame


def decode_frame(frame: bytes, size: int, seed: int) -> np.ndarray:
    """Checks a frame against the expected `size` and `seed`, and returns a view of its payload."""
    if len(frame) != _HEAD_BYTES + size + _TAIL_BYTES or not frame.startswith(_head(size)):
        raise TransferError("corrupt", "a frame has the wrong length")
    payload = memoryview(frame)[_HEAD_BYTES:-_TAIL_BYTES]
    if not frame.endswith(_tail(payload, seed)):
        raise TransferError("corrupt", "a frame is damaged, missing or repeated")
    return np.frombuffer(payload, np.uint8)


def _head(size: int) -> bytes:
    return _PAYLOAD_TAG + bytes(size >> 7 * n & 0x7F | 0x80 * (n < 3) for n in range(4))


def _tail(payload: memoryview, seed: int) -> bytes:
    return _CHECKSUM_TAG + xxhash.xxh3_64_intdigest(payload, seed=seed).to_bytes(8, "little")
