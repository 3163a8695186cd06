"""Times the transports alone: one request's cache, from a pool in one process to a pool in another.

python benchmarks/transfer.py [--tokens 8192 131072] [--device cuda]

The cache has glm-slice's parts, random contents and shuffled pages. Every copy is checked.
"""

import argparse
import multiprocessing
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import numpy as np
import torch
import uvloop

sys.path[0] = str(Path(__file__).parents[1])  # as a script, it would not find its own package

from disagg.cluster.process import tune_process
from disagg.common import rpc
from disagg.common.credentials import ClusterCredentials
from disagg.kv_cache.parts import CacheLayout, CachePart
from disagg.kv_cache.pools import Allocate, CachePools, private_memory
from disagg.kv_transfer.copier import Copier, WriteGuard
from disagg.kv_transfer.manifest import CacheLocation, manifest_of, pending_copies
from disagg.kv_transfer.receiver import Receiver
from disagg.kv_transfer.transports import grpc_transport
from disagg.kv_transfer.transports.base import Source
from disagg.kv_transfer.transports.ipc_transport import Export, IpcSource
from disagg.v1.worker_pb2 import Pool

REPEATS, KEYS = 9, ClusterCredentials("a secret for this benchmark alone")
_MLA = [
    CachePart("mla_latents", (512,), torch.bfloat16, 1),
    CachePart("index_keys", (128,), torch.bfloat16, 4),
    CachePart("index_pending", (2, 4, 128), torch.bfloat16, None),
]
_KDA = [
    CachePart("kda_state", (64, 128, 128), torch.float32, None),
    CachePart("conv_history", (3, 3, 64, 128), torch.bfloat16, None),
]
LAYOUT = CacheLayout([(n, p) for n in range(8) for p in (_MLA if n % 4 == 3 else _KDA)], 64)


def filled(pages: int, device: str, allocate: Allocate = private_memory) -> CachePools:
    cache = CachePools(LAYOUT, pages, 1, torch.device(device), allocate=allocate)
    cache.memory.random_(generator=torch.Generator(device).manual_seed(0))
    return cache


def send(pages: int, device: str, parent: Connection) -> None:
    export = Export(mappable=True)
    cache = filled(pages, device, export.allocate)
    export.describe(cache)
    service = grpc_transport.MemoryService(Copier(cache), export.pool.id)
    listener = rpc.ThreadedListener(
        KEYS, grpc_transport.READ, service.read, grpc_transport.SERVER_THREADS
    )
    export.pool.address = listener.start("127.0.0.1")
    tune_process()
    parent.send_bytes(export.pool.SerializeToString())
    parent.recv_bytes()


async def seconds(source: Source, copier: Copier, pool: Pool, ends: list[CacheLocation]) -> float:
    """From the news that all is ready. The manifest comes before the prefill."""
    (pending,) = pending_copies(
        copier.cache.map, 0, ends[1], manifest_of(LAYOUT, ends[0], [pool], 0)
    )
    receiver = Receiver(WriteGuard(copier), lambda transport, count: None)
    receiver.add(pending, source)
    began = time.perf_counter()
    receiver.fetch(None)
    assert await receiver.settled(60)
    return time.perf_counter() - began


async def measure(lengths: list[int], device: str) -> None:
    pages, (ours, theirs) = LAYOUT.pages_for(max(lengths)), multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    sender = spawn.Process(target=send, args=(pages, device, theirs), daemon=True)
    sender.start()
    theirs.close()
    cache, sent, rng = filled(pages, device), filled(pages, device), np.random.default_rng(0)
    copier, pool = Copier(cache), Pool.FromString(ours.recv_bytes())
    tune_process()
    for source in (
        grpc_transport.GrpcSource(pool, KEYS),
        IpcSource(pool, cache.map.nbytes, copier),
    ):
        for tokens in lengths:
            count = LAYOUT.pages_for(tokens)
            ends = [CacheLocation(rng.permutation(pages)[:count].tolist(), 0, 0) for _ in range(2)]
            cache.memory.zero_()[-1].item()
            runs = [await seconds(source, copier, pool, ends) for _ in range(1 + REPEATS)][1:]
            for part, here, there in zip(LAYOUT.parts, cache.tensors, sent.tensors, strict=True):
                read, written = (end.pages if part.part.paged else [0] for end in ends)
                assert here.view(torch.uint8)[:, written].equal(there.view(torch.uint8)[:, read])
            moved = count * LAYOUT.page_bytes + LAYOUT.slot_bytes
            print(
                f"{source.transport}, {tokens} tokens: {moved / 1e6:.1f} MB in "
                f"{1e3 * median(runs):.2f} ms, {moved / median(runs) / 1e9:.2f} GB/s"
            )
        source.close()
    ours.send_bytes(b"")
    sender.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[8192, 131072])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    print(torch.cuda.get_device_name() if args.device == "cuda" else "CPU")
    uvloop.run(measure(args.tokens, args.device))


if __name__ == "__main__":
    main()
