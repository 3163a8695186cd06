"""Copies between the prefix cache's tiers, as plain numbers that every rank carries out alike."""

import json
from collections.abc import Sequence
from enum import IntEnum
from typing import Literal, NamedTuple


class Kind(IntEnum):
    """What a unit of the cache is. The disk format stores these numbers."""

    PAGE = 0
    STATE = 1


Entry = tuple[Kind, bytes]  # with its page's hash


class Copy(NamedTuple):
    """`offload` goes from the device to the host and `load` back. `write` goes from the host to
    the disk, and `read` from the disk to the device."""

    action: Literal["offload", "load", "write", "read", "delete"]
    kind: Kind
    device: Sequence[int] = ()  # pages, or rows of the state pools
    host: Sequence[int] = ()
    keys: Sequence[bytes] = ()  # of files


class Move(NamedTuple):
    """Copies that start once every earlier step has ended. With none, it only waits for that."""

    number: int
    copies: Sequence[Copy]
    commits: Sequence[Sequence[int]] = ()  # decoding slots that it copies, and their lengths

    def encode(self) -> bytes:
        copies = [(*copy[:-1], [key.hex() for key in copy.keys]) for copy in self.copies]
        return json.dumps([self.number, copies, self.commits]).encode()

    @classmethod
    def decode(cls, message: bytes) -> "Move":
        number, rows, commits = json.loads(message)
        copies = [
            Copy(action, Kind(kind), device, host, list(map(bytes.fromhex, keys)))
            for action, kind, device, host, keys in rows
        ]
        return cls(number, copies, commits)


class Outcome(NamedTuple):
    """How a move ended."""

    number: int
    seconds: float = 0.0
    failed: Sequence[Entry] = ()  # files that could not be read or written
    error: str = ""  # any other failure, after which the cache cannot be trusted

    def merge(self, other: "Outcome") -> "Outcome":
        seconds, failed = max(self.seconds, other.seconds), [*self.failed, *other.failed]
        return Outcome(self.number, seconds, failed, self.error or other.error)

    def encode(self) -> bytes:
        failed = [(kind, key.hex()) for kind, key in self.failed]
        return json.dumps([self.number, self.seconds, failed, self.error]).encode()

    @classmethod
    def decode(cls, message: bytes) -> "Outcome":
        number, seconds, failed, error = json.loads(message)
        return cls(number, seconds, [(Kind(k), bytes.fromhex(key)) for k, key in failed], error)
