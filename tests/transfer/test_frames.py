import random

import pytest

from disagg.transfer.errors import TransferError
from disagg.transfer.frames import FRAME_BYTES, checksum, decode_event, encode_frame
from disagg.v1.worker_pb2 import PrefillEvent


@pytest.mark.parametrize("size", [1, 127, 128, 16384, FRAME_BYTES])
def test_frames_are_ordinary_protobuf_in_both_directions(size):
    payload = random.Random(size).randbytes(size)
    parsed = PrefillEvent.FromString(encode_frame(2, 7, memoryview(payload)))
    assert (parsed.payload, parsed.frame.part, parsed.frame.first_row) == (payload, 2, 7)
    event, view = decode_event(parsed.SerializeToString())
    assert view == payload and event.frame == parsed.frame
    assert event.frame.checksum == checksum(2, 7, view) != checksum(2, 8, view)


def test_a_message_cut_anywhere_is_corrupt():
    message = encode_frame(1, 3, memoryview(bytes(200)))
    for end in range(1, len(message)):
        with pytest.raises(TransferError):
            decode_event(message[:end])


def test_a_length_that_runs_on_is_corrupt():
    """Found by the fuzzer: the reader took a length that protobuf would read otherwise."""
    message = bytearray(encode_frame(1, 3, memoryview(bytes(200))))
    message[4] |= 0x80
    with pytest.raises(TransferError, match="length"):
        decode_event(bytes(message))
