import ctypes

import numpy as np
import pytest
import xxhash

from disagg.kv_transfer.errors import TransferError
from disagg.kv_transfer.transports.grpc_frames import FRAME_BYTES, decode_frame, encode_frame
from disagg.v1.worker_pb2 import Frame


def framed(payload, seed):
    size = len(payload)
    return encode_frame(
        size, lambda address: ctypes.memmove(address, payload.tobytes(), size), seed
    )


@pytest.mark.parametrize("size", [1, 127, 128, 16384, FRAME_BYTES])
def test_a_frame_is_what_the_proto_says(size):
    payload = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
    frame = framed(payload, seed=5)
    checksum = xxhash.xxh3_64_intdigest(payload.tobytes(), seed=5)
    assert Frame.FromString(frame) == Frame(payload=payload.tobytes(), checksum=checksum)
    assert np.array_equal(decode_frame(frame, size, seed=5), payload)


def test_a_frame_cut_anywhere_is_corrupt():
    frame = framed(np.zeros(200, np.uint8), seed=5)
    for end in range(len(frame)):
        with pytest.raises(TransferError):
            decode_frame(frame[:end], 200, seed=5)


def test_a_length_that_runs_on_is_corrupt():
    """Found by the fuzzer: the reader took a length that protobuf would read otherwise."""
    frame = bytearray(framed(np.zeros(200, np.uint8), seed=5))
    frame[4] |= 0x80
    with pytest.raises(TransferError, match="length"):
        decode_frame(bytes(frame), 200, seed=5)
