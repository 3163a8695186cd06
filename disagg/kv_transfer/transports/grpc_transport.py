"""The gRPC transport: both ends of the Memory service.

A read is gathered in one launch, crosses as frames, and is scattered in one launch. One thread
takes it all the way at each end, since a frame that changes cores costs more than its copies.
"""

import queue
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.common.metrics import Transport
from disagg.kv_transfer import errors
from disagg.kv_transfer.copier import STAGING_BYTES, Copier, WriteGuard
from disagg.kv_transfer.errors import TransferError
from disagg.kv_transfer.transports.grpc_frames import (
    FRAME_BYTES,
    decode_frame,
    encode_frame,
    read_seed,
)
from disagg.v1.worker_pb2 import Pool, ReadRequest
from disagg_kernels.copy import Runs

READ = "/disagg.v1.Memory/Read"
CONNECTIONS = 6  # to each sender
# Each read ends in a launch, which on a shared GPU waits for its turn, so few and large is best.
SMALL_READ_BYTES = 4 << 20
# Reads served at once, each with a staging buffer. A receiver that stops holds one a connection.
SERVER_THREADS = 64


class MemoryService:
    """Serves reads of the KV cache. Prefill.Run says whether the bytes belong to a request."""

    def __init__(self, copier: Copier, pool_id: bytes) -> None:
        self._copier, self._pool_id = copier, pool_id

    def read(self, message: bytes) -> Iterator[bytes]:
        staged, seed = self._copier.gather(*self._checked(message)), read_seed(message)
        for start in range(0, len(staged), FRAME_BYTES):
            yield encode_frame(staged[start : start + FRAME_BYTES], seed + start)

    def _checked(self, message: bytes) -> tuple[np.ndarray, np.ndarray]:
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
        return offsets, sizes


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
        read = (runs.sizes.cumsum() - runs.sizes) // -(-total // reads)
        cuts = np.flatnonzero(np.diff(read)) + 1
        return [Runs(*share) for share in zip(*(np.split(x, cuts) for x in runs), strict=True)]

    def begin(self, runs: Runs, guard: WriteGuard) -> Callable[[], None]:
        return partial(self.copy, runs, guard)

    def copy(self, runs: Runs, guard: WriteGuard) -> None:
        offsets, sizes = (x.astype("<i8").tobytes() for x in (runs.sources, runs.sizes))
        request = ReadRequest(pool_id=self._pool_id, offsets=offsets, sizes=sizes)
        message, staged = request.SerializeToString(), guard.copier.staging()
        with closing(self._frames(message)) as frames:
            receive(frames, read_seed(message), staged.numpy()[: runs.sizes.sum()])
        guard.write(Runs.packed(runs.targets, runs.sizes).reversed(), staged.data_ptr())

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        for connection in self._connections:
            connection.close()

    def _frames(self, message: bytes) -> Generator[bytes, None, None]:
        connection = self._free.get()
        try:
            yield from connection.call(message, timeout=errors.STALL_SECONDS)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise TransferError("stalled", "a read of the sender's pool never ended") from None
            raise TransferError("unreachable", error.details() or error.code().name) from None
        finally:
            self._free.put(connection)


def receive(frames: Iterator[bytes], seed: int, into: np.ndarray) -> None:
    """Copies a read's frames `into` a buffer. Raises unless exactly the right ones came."""
    start = 0
    for frame in frames:
        if start >= len(into):
            raise TransferError("corrupt", "a read has a frame too many")
        place = into[start : start + FRAME_BYTES]
        np.copyto(place, decode_frame(frame, len(place), seed + start))
        start += len(place)
    if start < len(into):
        raise TransferError("corrupt", f"{start} of a read's {len(into)} bytes arrived")
