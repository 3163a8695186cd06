"""Checksums of a KV transfer's control messages."""

import xxhash
from google.protobuf.message import DecodeError

from disagg.kv_transfer.errors import TransferError
from disagg.v1.worker_pb2 import PrefillEvent, PrefillRequest


class EventChecksum:
    """Adds and verifies them. They cover the request too, so a corrupted prompt is detected."""

    def __init__(self, request: PrefillRequest) -> None:
        self._seed = xxhash.xxh3_64_intdigest(request.SerializeToString(deterministic=True))

    def encode(self, event: PrefillEvent) -> bytes:
        event.checksum = self._checksum(event)
        return event.SerializeToString()

    def decode(self, message: bytes) -> PrefillEvent:
        try:
            event = PrefillEvent.FromString(message)
        except DecodeError:
            raise TransferError("corrupt", "a message cannot be parsed") from None
        claimed = event.checksum
        if claimed != self._checksum(event):
            raise TransferError("corrupt", "a message is damaged, or is for another request")
        return event

    def _checksum(self, event: PrefillEvent) -> int:
        event.ClearField("checksum")
        return xxhash.xxh3_64_intdigest(event.SerializeToString(deterministic=True), self._seed)
