"""The disk tier's files: one for each page or state snapshot of one rank.

This is a stored format, which docs/prefix-caching.md describes. Every later release must read it,
so a change needs a new VERSION beside this one.
"""

import contextlib
import errno
import fcntl
import json
import logging
import os
import re
import struct
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import chain, count
from pathlib import Path

import numpy as np
import xxhash

from disagg.common.errors import ConfigError
from disagg.kv_cache.moves import Entry, Kind
from disagg.kv_cache.parts import CacheLayout

log = logging.getLogger(__name__)

MAGIC, VERSION = b"DISAGGKV", 1
# Magic, version, kind, fingerprint, key and the payload's bytes. The checksum and payload follow.
_HEADER = struct.Struct("<8sII32s32sQ")
HEADER_BYTES = _HEADER.size + 8
_SUFFIXES = {Kind.PAGE: "page", Kind.STATE: "state"}
_NAME = re.compile(r"([0-9a-f]{64})\.(page|state)")
_WARNING_SECONDS = 60


def disk_fingerprint(model: Mapping[str, object], layout: CacheLayout, shard: int) -> bytes:
    """A hash of all that an entry's bytes depend on: the `model`, and this rank's part of it."""
    parts = [
        (p.part.name, str(p.part.dtype).removeprefix("torch."), p.unit_shape, p.layers)
        for p in layout.parts
    ]
    rank = shard, layout.ranks, layout.layers.start, layout.layers.stop
    described = dict(model=model, page_size=layout.page_size, parts=parts, rank=rank)
    return sha256(json.dumps(described, sort_keys=True).encode()).digest()


class DiskStore:
    """A folder that one rank has locked: the first that is free, trying `preferred` before all.
    `unit_bytes` are those of a page and of a state. Any thread may read and write."""

    def __init__(
        self,
        root: Path,
        role: str,
        fingerprint: bytes,
        unit_bytes: Sequence[int],
        preferred: int = 0,
    ) -> None:
        self._fingerprint, self._unit_bytes, self._warned_at = fingerprint, unit_bytes, -np.inf
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            for number in chain([preferred], count()):
                self.path = root / f"v{VERSION}-{fingerprint[:8].hex()}-{role}-{number}"
                if (folder := _claim(self.path)) is not None:
                    # Files are opened through it, so nobody can put another folder in its place.
                    self.number, self._folder = number, folder
                    break
        except OSError as error:
            raise ConfigError(f"--prefix-cache-dir {root}: {error.strerror}") from None
        self.close = weakref.finalize(self, os.close, self._folder)

    def scan(self) -> list[Entry]:
        """The entries, oldest first. Those of the wrong size are deleted."""
        found = []
        with os.scandir(self._folder) as files:
            for file in files:
                if name := _NAME.fullmatch(file.name):
                    kind, key = Kind[name[2].upper()], bytes.fromhex(name[1])
                    with contextlib.suppress(OSError):
                        status = file.stat(follow_symlinks=False)
                        if status.st_size == HEADER_BYTES + self._unit_bytes[kind]:
                            found.append((status.st_mtime_ns, kind, key))
                        else:
                            self.delete(kind, key)
        return [(kind, key) for _, kind, key in sorted(found)]

    def write(self, kind: Kind, key: bytes, payload: np.ndarray) -> bool:
        """Nothing is synced: the checksum finds what a crash has torn."""
        try:
            with open(_name(kind, key), "wb", opener=self._open) as file:
                file.write(self._header(kind, key, payload))
                file.write(payload.data)
        except OSError as error:
            self._warn(f"cannot write to {self.path}: {error.strerror}")
            self.delete(kind, key)
            return False
        return True

    def read(self, kind: Kind, keys: Sequence[bytes], rows: np.ndarray) -> list[int]:
        """Reads each entry into its row. Returns the rows that now hold their very entry, whole."""
        files, sound, header = dict[int, int](), [], bytearray(HEADER_BYTES)
        with contextlib.ExitStack() as opened:
            # Asked for first, so that the disk has work while threads check and copy.
            for n, key in enumerate(keys):
                with self._reading():
                    files[n] = self._open(_name(kind, key), os.O_RDONLY)
                    opened.callback(os.close, files[n])
                    os.posix_fadvise(files[n], 0, 0, os.POSIX_FADV_WILLNEED)
            for n, file in files.items():
                with self._reading():
                    whole = os.readv(file, [header, rows[n].data]) == HEADER_BYTES + len(rows[n])
                    if whole and header == self._header(kind, keys[n], rows[n]):
                        sound.append(n)
                    else:
                        self._warn(f"an entry in {self.path} is damaged")
        return sound

    def delete(self, kind: Kind, key: bytes) -> None:
        with contextlib.suppress(OSError):
            os.unlink(_name(kind, key), dir_fd=self._folder)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self._folder)

    def _header(self, kind: Kind, key: bytes, payload: np.ndarray) -> bytes:
        header = _HEADER.pack(MAGIC, VERSION, kind, self._fingerprint, key, len(payload))
        checksum = xxhash.xxh3_64(header)
        checksum.update(payload.data)
        return header + checksum.intdigest().to_bytes(8, "little")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._warn(f"cannot read from {self.path}: {error.strerror}")

    def _warn(self, message: str) -> None:
        if (now := time.monotonic()) > self._warned_at + _WARNING_SECONDS:
            self._warned_at = now
            log.warning("the prefix cache goes without some entries: %s", message)


def _name(kind: Kind, key: bytes) -> str:
    return f"{key.hex()}.{_SUFFIXES[kind]}"


def _claim(path: Path) -> int | None:
    """Makes and locks a private folder. None if it is in use, a link, or another user's."""
    with contextlib.suppress(FileExistsError):
        path.mkdir(0o700)
        if path.stat().st_uid != os.geteuid():
            path.rmdir()
            raise OSError(errno.EPERM, "its file system gives new folders to another user")
    if path.is_symlink() or not path.is_dir() or path.stat().st_uid != os.geteuid():
        return None
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    with contextlib.ExitStack() as cleanup, contextlib.suppress(BlockingIOError):
        cleanup.callback(os.close, folder)
        if os.fstat(folder).st_uid == os.geteuid():
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.fchmod(folder, 0o700)
            cleanup.pop_all()
            return folder
    return None
