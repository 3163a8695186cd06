"""The gRPC transport: both ends of the Memory service.

A read crosses as frames. A CPU gathers straight into each frame, and scatters straight from it. A
GPU does either in one launch, through a staging buffer. One thread takes a read all the way at each
end, since a frame that changes cores costs more than its copies.
"""

import ctypes
import queue
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import pairwise

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.common.metrics import Transport
from disagg.kv_transfer import errors
from disagg.kv_transfer.copier import STAGING_BYTES, Copier, WriteGuard
from disagg.kv_transfer.errors import TransferError
from disagg.kv_transfer.transports.base import divide
from disagg.kv_transfer.transports.grpc_frames import (
    FRAME_BYTES,
    decode_frame,
    encode_frame,
    read_seed,
)
from disagg.v1.worker_pb2 import NixlMemory, Pool, ReadRequest
from disagg_kernels.copy import Runs

READ = "/disagg.v1.Memory/Read"
CONNECTIONS = 6  # to each sender
# Each read ends in a launch, which on a shared GPU waits for its turn, so few and large is best.
SMALL_READ_BYTES = 4 << 20
# Reads served at once, each with a staging buffer. A receiver that stops holds one a connection.
SERVER_THREADS = 64

# Offsets, sizes and a receiver's buffer: packs the runs there through NIXL.
Write = Callable[[np.ndarray, np.ndarray, NixlMemory], None]


class MemoryService:
    """Serves reads of the KV cache. Prefill.Run says whether the bytes belong to a request."""

    def __init__(self, copier: Copier, pool_id: bytes, write: Write | None = None) -> None:
        self._copier, self._pool_id, self._write = copier, pool_id, write

    def read(self, message: bytes) -> Iterator[bytes]:
        request, offsets, sizes = self._checked(message)
        if not (self._write and request.HasField("into")):
            yield from self._frames(offsets, sizes, read_seed(message))
            return
        try:
            self._write(offsets, sizes, request.into)
        except TransferError as error:
            raise rpc.CallError(grpc.StatusCode.UNAVAILABLE, str(error)) from None

    def _frames(self, offsets: np.ndarray, sizes: np.ndarray, seed: int) -> Iterator[bytes]:
        if self._copier.reaches_any_memory:
            for number, runs in enumerate(by_frame(offsets, sizes)):
                gather = partial(self._copier.gather_into, runs)
                yield encode_frame(int(runs.sizes.sum()), gather, seed + number * FRAME_BYTES)
            return
        staged = self._copier.gather(offsets, sizes)
        for start in range(0, len(staged), FRAME_BYTES):
            payload = staged[start : start + FRAME_BYTES]
            yield encode_frame(len(payload), partial(_copy_out, payload), seed + start)

    def _checked(self, message: bytes) -> tuple[ReadRequest, np.ndarray, np.ndarray]:
        invalid, end = grpc.StatusCode.INVALID_ARGUMENT, self._copier.cache.map.nbytes
        try:
            request = ReadRequest.FromString(message)
            offsets, sizes = (np.frombuffer(x, "<i8") for x in (request.offsets, request.sizes))
        except (DecodeError, ValueError):
            raise rpc.CallError(invalid, "the message is no ReadRequest") from None
        if request.pool_id != self._pool_id:
            raise rpc.CallError(grpc.StatusCode.NOT_FOUND, "that pool is another worker's")
        if len(offsets) != len(sizes) or ((sizes < 1) | (sizes > STAGING_BYTES)).any():
            raise rpc.CallError(invalid, "each run needs an offset and a size")
        host = self._copier.cache.map.host_range
        inside = (offsets >= 0) & (offsets <= end - sizes)
        inside |= (offsets >= host.start) & (offsets <= host.stop - sizes)
        if not inside.all() or sizes.sum() > STAGING_BYTES:
            raise rpc.CallError(
                invalid, f"runs must lie in the pool, {STAGING_BYTES} bytes at most"
            )
        return request, offsets, sizes


class GrpcSource:
    transport: Transport = "grpc"
    # Two reads a connection, so that it carries one while the other is scattered.
    lanes, by_layer, broken = 2 * CONNECTIONS, True, False

    def __init__(self, pool: Pool, credentials: ClusterCredentials) -> None:
        self.threads, self._pool_id = ThreadPoolExecutor(self.lanes, "lane"), pool.id
        self._connections = [
            rpc.Connection(pool.address, credentials, READ) for _ in range(CONNECTIONS)
        ]
        self._free: queue.SimpleQueue[rpc.Connection] = queue.SimpleQueue()
        for connection in self._connections:
            self._free.put(connection)

    def split(self, runs: Runs) -> list[Runs]:
        """Divides byte ranges into whole rounds of the connections, so that they end together."""
        runs = runs.cut(FRAME_BYTES)
        total, most = int(runs.sizes.sum()), STAGING_BYTES - FRAME_BYTES
        reads = CONNECTIONS * -(-total // (CONNECTIONS * most))
        reads = min(reads, -(-total // min(SMALL_READ_BYTES, most)))
        return divide(runs, runs.sizes, -(-total // reads))

    def begin(self, runs: Runs, guard: WriteGuard) -> Callable[[], None]:
        return partial(self.copy, runs, guard)

    def copy(self, runs: Runs, guard: WriteGuard) -> None:
        message = read_request(self._pool_id, runs.sources, runs.sizes)
        with closing(self._frames(message)) as frames:
            payloads = checked_payloads(frames, read_seed(message), int(runs.sizes.sum()))
            if guard.copier.reaches_any_memory:
                for payload, places in zip(
                    payloads, by_frame(runs.targets, runs.sizes), strict=True
                ):
                    guard.write(places.reversed(), payload.ctypes.data)
                return
            staged = guard.copier.staging()
            for number, payload in enumerate(payloads):
                _copy_out(payload, staged.data_ptr() + number * FRAME_BYTES)
        guard.write(Runs.packed(runs.targets, runs.sizes).reversed(), staged.data_ptr())

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        for connection in self._connections:
            connection.close()

    def _frames(self, message: bytes) -> Generator[bytes, None, None]:
        connection = self._free.get()
        try:
            yield from call_read(connection, message, errors.STALL_SECONDS)
        finally:
            self._free.put(connection)


def read_request(
    pool_id: bytes, offsets: np.ndarray, sizes: np.ndarray, into: NixlMemory | None = None
) -> bytes:
    packed = (x.astype("<i8").tobytes() for x in (offsets, sizes))
    request = ReadRequest(pool_id=pool_id, into=into)
    request.offsets, request.sizes = packed
    return request.SerializeToString()


def call_read(connection: rpc.Connection, message: bytes, seconds: float) -> Iterator[bytes]:
    try:
        yield from connection.call(message, timeout=seconds)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            raise TransferError("stalled", "a read of the sender's pool never ended") from None
        raise TransferError("unreachable", error.details() or error.code().name) from None


def by_frame(offsets: np.ndarray, sizes: np.ndarray) -> list[Runs]:
    """For each frame of a read of these byte ranges: from the KV cache to that frame's payload."""
    starts, total = sizes.cumsum() - sizes, sizes.sum()
    edges = np.union1d(starts, np.arange(0, total, FRAME_BYTES))
    run = starts.searchsorted(edges, "right") - 1
    pieces = offsets[run] + edges - starts[run], edges % FRAME_BYTES, np.diff(edges, append=total)
    firsts = [*np.flatnonzero(edges % FRAME_BYTES == 0), len(edges)]
    return [Runs(*(column[first:end] for column in pieces)) for first, end in pairwise(firsts)]


def checked_payloads(frames: Iterator[bytes], seed: int, total: int) -> Iterator[np.ndarray]:
    """The payloads of a read of `total` bytes. Raises unless exactly the right frames come."""
    start = 0
    for frame in frames:
        if start >= total:
            raise TransferError("corrupt", "a read has a frame too many")
        payload = decode_frame(frame, min(FRAME_BYTES, total - start), seed + start)
        yield payload
        start += len(payload)
    if start < total:
        raise TransferError("corrupt", f"{start} of a read's {total} bytes arrived")


def _copy_out(payload: np.ndarray, address: int) -> None:
    ctypes.memmove(address, payload.ctypes.data, len(payload))  # without the GIL
