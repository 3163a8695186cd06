"""Frames on the wire. Each is a valid PrefillEvent, but its payload is written and found by hand:
protobuf would copy it twice at each end while holding the GIL."""

import xxhash
from google.protobuf.message import DecodeError

from disagg.transfer.errors import TransferError
from disagg.v1.worker_pb2 import FirstToken, Frame, Job, PrefillEvent

FRAME_BYTES = 1 << 20

_PAYLOAD_TAG = b"\x0a"  # field 1, length-delimited
_LENGTH_BYTES = 4  # a varint, padded so that the payload starts at a fixed place
_PAYLOAD_START = len(_PAYLOAD_TAG) + _LENGTH_BYTES


def encode_frame(part: int, first_row: int, payload: memoryview) -> bytes:
    frame = Frame(part=part, first_row=first_row, checksum=checksum(part, first_row, payload))
    digits = [len(payload) >> 7 * n & 0x7F for n in range(_LENGTH_BYTES)]
    length = bytes([*(digit | 0x80 for digit in digits[:-1]), digits[-1]])
    return b"".join([_PAYLOAD_TAG, length, payload, PrefillEvent(frame=frame).SerializeToString()])


def decode_event(message: bytes) -> tuple[PrefillEvent, memoryview]:
    """The event, and its payload: a view of `message`, not yet checked."""
    view, start, end = memoryview(message), 0, 0
    if message.startswith(_PAYLOAD_TAG):
        for start, digit in enumerate(view[1:_PAYLOAD_START], 2):
            end |= (digit & 0x7F) << 7 * (start - 2)
            if digit < 0x80:
                break
        else:
            raise TransferError("corrupt", "a frame's length has no end")
        end += start
        if end >= len(message):
            raise TransferError("corrupt", "a frame is cut short")
    try:
        return PrefillEvent.FromString(bytes(view[end:])), view[start:end]
    except DecodeError:
        raise TransferError("corrupt", "a message cannot be parsed") from None


def checksum(part: int, first_row: int, payload: memoryview) -> int:
    return xxhash.xxh3_64_intdigest(payload, seed=(part << 40) + first_row)


def first_token_checksum(token: FirstToken, job: Job) -> int:
    """It covers the job too, so a prompt that was damaged on its way to the sender shows here."""
    logprobs = token.logprobs if token.HasField("logprobs") else None
    content = FirstToken(id=token.id, logprobs=logprobs)
    seed = xxhash.xxh3_64_intdigest(job.SerializeToString(deterministic=True))
    return xxhash.xxh3_64_intdigest(content.SerializeToString(deterministic=True), seed=seed)
