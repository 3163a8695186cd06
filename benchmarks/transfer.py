"""Times the transports alone: one request's cache, from a pool in one process to a pool in another.

python benchmarks/transfer.py [--tokens 8192 131072] [--device cuda] [--ranks 1]

The cache has glm-slice's parts, random contents and shuffled pages. The transports take turns, and
each one's copy is checked. NIXL is timed if it is installed. With --ranks, that many pairs of
processes each move such a cache at once, and the figure is their total.

Between two hosts, as RDMA needs, start with `--send --host ADDRESS` on one. It prints the command
for the other. The sender's flags hold for both.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import os
import secrets
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from statistics import median
from threading import Barrier
from typing import NamedTuple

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
from disagg.kv_transfer.transports.ipc_transport import Export, IpcSource, boot_id
from disagg.kv_transfer.transports.nixl_devices import is_installed
from disagg.kv_transfer.transports.nixl_reads import ReadSource
from disagg.kv_transfer.transports.nixl_transport import Nixl
from disagg.v1.worker_pb2 import Pool

REPEATS, SECRET_VARIABLE = 9, "TRANSFER_SECRET"
PATIENCE_SECONDS = 300  # for the other ranks
SPAWN = multiprocessing.get_context("spawn")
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


class Plan(NamedTuple):
    tokens: list[int]
    device: str
    ranks: int


class Timing(NamedTuple):
    transport: str
    tokens: int
    seconds: float


def filled(plan: Plan, rank: int, allocate: Allocate = private_memory) -> CachePools:
    if plan.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    pages = LAYOUT.pages_for(max(plan.tokens))
    cache = CachePools(LAYOUT, pages, 1, torch.device(plan.device), allocate=allocate)
    # Made on the CPU, since two kinds of GPU draw different numbers from one seed.
    content = bytearray(np.random.default_rng(0).bytes(cache.map.nbytes))
    cache.memory.copy_(torch.frombuffer(content, dtype=torch.uint8))
    return cache


def send(plan: Plan, rank: int, host: str, secret: str, parent: Connection) -> None:
    export = Export(mappable=True)
    cache = filled(plan, rank, export.allocate)
    export.describe(cache)
    copier, keys = Copier(cache), ClusterCredentials(secret)
    nixl = Nixl("nixl" if is_installed() else "grpc", copier, keys)
    service = grpc_transport.MemoryService(copier, export.pool.id, nixl.write)
    listener = rpc.ThreadedListener(
        keys, grpc_transport.READ, service.read, grpc_transport.SERVER_THREADS
    )
    export.pool.address = listener.start(host)
    nixl.start(host, export.pool)
    tune_process()
    parent.send_bytes(export.pool.SerializeToString())
    with contextlib.suppress(EOFError):
        parent.recv_bytes()
    nixl.stop()


@contextlib.contextmanager
def sending(plan: Plan, host: str, secret: str) -> Iterator[list[bytes]]:
    """A process for each rank. Gives the descriptions of their pools."""
    pipes, processes = [], []
    for rank in range(plan.ranks):
        ours, theirs = multiprocessing.Pipe()
        process = SPAWN.Process(target=send, args=(plan, rank, host, secret, theirs), daemon=True)
        process.start()
        theirs.close()
        pipes.append(ours)
        processes.append(process)
    yield [pipe.recv_bytes() for pipe in pipes]
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.close()
        process.join()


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


def sources(pool: Pool, copier: Copier, host: str, secret: str) -> Iterator[tuple[str, Source]]:
    yield "grpc", grpc_transport.GrpcSource(pool, ClusterCredentials(secret))
    if pool.HasField("nixl") and is_installed():
        nixl = Nixl("nixl", copier, ClusterCredentials(secret))
        nixl.start(host, None)
        assert nixl.devices
        source = nixl.open(pool)
        way = "shared memory" if isinstance(source, ReadSource) else "TCP"
        yield f"nixl by {'RDMA' if nixl.devices.rdma else way}", source
    if pool.boot_id == boot_id():
        mapped = IpcSource(pool, copier.cache.map.nbytes, copier)
        yield mapped.transport, mapped


def receive(
    plan: Plan, rank: int, host: str, secret: str, described: bytes, together: Barrier
) -> list[Timing]:
    cache, sent, rng = filled(plan, rank), filled(plan, rank), np.random.default_rng(0)
    copier, pool, timings = Copier(cache), Pool.FromString(described), []
    opened = dict(sources(pool, copier, host, secret))
    tune_process()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        for tokens in plan.tokens:
            count = LAYOUT.pages_for(tokens)
            shuffled = (rng.permutation(cache.pages)[:count].tolist() for _ in range(2))
            ends = [CacheLocation(pages, 0, 0) for pages in shuffled]
            for source in opened.values():
                cache.memory.zero_()[-1].item()
                runner.run(seconds(source, copier, pool, ends))
                check(cache, sent, ends)
            for name, source in list(opened.items()) * REPEATS:
                together.wait(PATIENCE_SECONDS)
                taken = runner.run(seconds(source, copier, pool, ends))
                timings.append(Timing(name, tokens, taken))
    for source in opened.values():
        source.close()
    return timings


def check(cache: CachePools, sent: CachePools, ends: list[CacheLocation]) -> None:
    for part, here, there in zip(LAYOUT.parts, cache.tensors, sent.tensors, strict=True):
        read, written = (end.pages if part.part.paged else [0] for end in ends)
        assert here.view(torch.uint8)[:, written].equal(there.view(torch.uint8)[:, read])


def measure(plan: Plan, host: str, secret: str, pools: list[bytes]) -> None:
    with SPAWN.Manager() as manager, ProcessPoolExecutor(plan.ranks, SPAWN) as processes:
        together = manager.Barrier(plan.ranks)
        ranks = [
            processes.submit(receive, plan, rank, host, secret, pool, together)
            for rank, pool in enumerate(pools)
        ]
        runs = defaultdict[tuple[str, int], list[float]](list)
        for timings in zip(*(rank.result() for rank in ranks), strict=True):
            runs[timings[0][:2]].append(max(timing.seconds for timing in timings))
    print(torch.cuda.get_device_name() if plan.device == "cuda" else "CPU")
    for (name, tokens), times in runs.items():
        moved = plan.ranks * (LAYOUT.pages_for(tokens) * LAYOUT.page_bytes + LAYOUT.slot_bytes)
        taken = median(times)
        print(
            f"{name}, {tokens} tokens: {moved / 1e6:.1f} MB in {1e3 * taken:.2f} ms, "
            f"{moved / taken / 1e9:.2f} GB/s, {median(runs['grpc', tokens]) / taken:.2f}x gRPC"
        )


def send_to_another_host(plan: Plan, host: str, secret: str) -> None:
    with (
        sending(plan, host, secret) as pools,
        Listener((host, 0), authkey=secret.encode()) as listener,
    ):
        command = f"python benchmarks/transfer.py --receive {host}:{listener.address[1]}"
        print(f"{SECRET_VARIABLE}={secret} {command} --host ITS_OWN_ADDRESS", flush=True)
        with listener.accept() as receiver, contextlib.suppress(EOFError):
            for message in json.dumps(plan).encode(), *pools:
                receiver.send_bytes(message)
            receiver.recv_bytes()


def receive_from_another_host(address: str, host: str, secret: str) -> None:
    their_host, _, port = address.rpartition(":")
    with Client((their_host, int(port)), authkey=secret.encode()) as sender:
        plan = Plan(*json.loads(sender.recv_bytes()))
        measure(plan, host, secret, [sender.recv_bytes() for _ in range(plan.ranks)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[8192, 131072])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--host", default="127.0.0.1", help="this host's IPv4 address")
    parser.add_argument("--send", action="store_true", help="wait for a receiver on another host")
    parser.add_argument("--receive", metavar="HOST:PORT", help="as --send prints it")
    args = parser.parse_args()
    plan, secret = Plan(args.tokens, args.device, args.ranks), secrets.token_hex(16)
    if args.send:
        send_to_another_host(plan, args.host, secret)
    elif args.receive:
        if SECRET_VARIABLE not in os.environ:
            parser.error(f"--receive needs {SECRET_VARIABLE}, as --send prints it")
        receive_from_another_host(args.receive, args.host, os.environ[SECRET_VARIABLE])
    else:
        with sending(plan, args.host, secret) as pools:
            measure(plan, args.host, secret, pools)


if __name__ == "__main__":
    main()
