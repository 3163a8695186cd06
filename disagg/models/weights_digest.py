"""The digest of every weight byte that a worker loads, whatever its files and parallel layout.

Threads hash each tensor while the loader copies it, so the disk is read once. Ranks that read the
same files on one host share the work. Each host hashes its own copy, and the copies must agree.
"""

import json
import mmap
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from io import BufferedReader
from pathlib import Path

import numpy as np
import xxhash

from disagg.common.errors import ModelError
from disagg.common.memory_file import memory_file

# Gives every rank's text, in rank order. Every rank of the worker must call it.
AllGather = Callable[[str], list[str]]

_THREADS = 4
_BLOCK_BYTES = 4 << 20  # read at once by each thread
_TASK_BYTES = 32 << 20  # a task for each small tensor would keep the GIL from the loader


def one_rank(text: str) -> list[str]:
    return [text]


class WeightFile:
    """A safetensors file, which must not change from now until the digest is taken."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _open(path) as file:
            self.stamp = _stamp(file)
        self._header: tuple[int, dict[str, dict[str, list[int]]]] | None = None

    def check_unchanged(self) -> None:
        self._reopen().close()

    def hash_tensors(self, names: Iterable[str]) -> dict[str, str]:
        """Of each tensor's dtype, shape and bytes."""
        hashes, block = {}, np.empty(_BLOCK_BYTES, np.uint8).data
        with self._reopen() as file:
            if not self._header:
                length = int.from_bytes(file.read(8), "little")
                self._header = 8 + length, json.loads(file.read(length))
            data, entries = self._header
            for name in names:
                first, end = (data + offset for offset in entries[name]["data_offsets"])
                state = xxhash.xxh3_128("{dtype}{shape}".format_map(entries[name]).encode())
                file.seek(first)
                for start in range(first, end, _BLOCK_BYTES):
                    state.update(block[: file.readinto(block[: end - start])])
                hashes[name] = state.hexdigest()
        return hashes

    def _reopen(self) -> BufferedReader:
        """Opening also makes NFS ask its server for the file's attributes."""
        file = _open(self.path)
        if _stamp(file) != self.stamp:
            file.close()
            raise ModelError(f"{self.path} changed while it was being loaded")
        return file


class WeightsDigest:
    """One rank's part of the digest. The constructor and `finish` are collectives."""

    def __init__(self, tensors: Mapping[str, WeightFile], all_gather: AllGather) -> None:
        self._tensors, self._all_gather = tensors, all_gather
        self._numbers = {name: number for number, name in enumerate(tensors)}
        self._files = list(dict.fromkeys(tensors.values()))
        self._claimed = _shared_flags(len(tensors), self._files, all_gather)
        self._threads = ThreadPoolExecutor(_THREADS, "digest")
        self._tasks: list[Future[dict[str, str]]] = []
        self._waiting, self._waiting_bytes = defaultdict[WeightFile, list[str]](list), 0

    def add(self, name: str, nbytes: int) -> None:
        """Hashes a tensor that this rank reads, unless a rank beside it has begun to. If two claim
        it at once, both hash it."""
        if not self._claimed[self._numbers[name]]:
            self._claimed[self._numbers[name]] = 1
            self._waiting[self._tensors[name]].append(name)
            self._waiting_bytes += nbytes
            if self._waiting_bytes >= _TASK_BYTES:
                self._submit()

    def finish(self) -> dict[str, str]:
        """The hash of each tensor that any rank has read. Call it after the last copy."""
        self._submit()
        own = merge(task.result() for task in self._tasks)
        self._threads.shutdown()
        for file in self._files:
            file.check_unchanged()
        return merge(map(json.loads, self._all_gather(json.dumps(own))))

    def _submit(self) -> None:
        for file, names in self._waiting.items():
            self._tasks.append(self._threads.submit(file.hash_tensors, names))
        self._waiting.clear()
        self._waiting_bytes = 0


def merge(parts: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Joins the ranks' tensor hashes."""
    merged: dict[str, str] = {}
    for part in parts:
        for name, value in part.items():
            if merged.setdefault(name, value) != value:
                raise ModelError(f"the ranks' copies of the checkpoint differ, in tensor {name}")
    return merged


def digest_of(hashes: Mapping[str, str]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(hashes, sort_keys=True).encode())


def _open(path: Path) -> BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def _stamp(file: BufferedReader) -> tuple[int, ...]:
    """Changes with any write or replacement: a program can set mtime back, but not ctime."""
    stat = os.fstat(file.fileno())
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _shared_flags(count: int, files: list[WeightFile], all_gather: AllGather) -> mmap.mmap:
    """Zeroed bytes, shared by the ranks that see these very files and each other's processes."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    seen = boot, os.readlink("/proc/self/ns/pid"), [file.stamp for file in files]
    key = xxhash.xxh3_128_hexdigest(repr(seen).encode())
    with open(memory_file("disagg-digest"), "r+b") as own:
        own.truncate(count + 1)  # an empty file cannot be mapped
        offers = all_gather(f"{key} /proc/{os.getpid()}/fd/{own.fileno()}")
        first = next(offer.split()[1] for offer in offers if offer.startswith(key))
        with open(first, "r+b") as shared:
            flags = mmap.mmap(shared.fileno(), 0)
        all_gather("")  # the first rank's descriptor stays open until all have mapped it
    return flags
