"""Times the host's work for a decode step, on a driver rank and on a worker rank.

python benchmarks/host.py MODEL [--requests 64] [--context 115000] [--ranks 8] [--profile]

A step is one CUDA graph, so any model serves whose KV cache fits. The GPU is idle as each step
starts, so that no wait for it is timed. The driver sends each step over TCP to a process for each
of its other `--ranks`, which only reads it.
"""

import argparse
import cProfile
import multiprocessing
import sys
import time
from array import array
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean, median
from types import SimpleNamespace
from typing import Any

import torch

sys.path[0] = str(Path(__file__).parents[1])  # as a script, it would not find its own package

from disagg.common import hub
from disagg.common.layout import Layout
from disagg.common.settings import EngineConfig
from disagg.distributed.links import connect_star
from disagg.distributed.tensor_parallel import Ranks
from disagg.engine.engine import Engine
from disagg.engine.request import Request, Route
from disagg.engine.runner.driver import Driver, PlanDecoder
from disagg.engine.startup.builder import start_engine

SETTLING_STEPS, TIMED_STEPS, NEW_TOKENS = 16, 256, 1024


class Follower(Ranks):
    """Makes the one rank act as a worker rank, which samples nothing."""

    is_driver = False


def start_readers(ranks: int) -> list[Connection]:
    """The driver's links to processes that stand for its other ranks."""

    def read(hub: str) -> None:
        (link,) = connect_star(1, [0, 1], "127.0.0.1", lambda _: [hub], 60)
        with suppress(EOFError):
            while True:
                link.recv_bytes()

    def start(hub: str) -> list[str]:
        for _ in range(ranks - 1):
            multiprocessing.get_context("fork").Process(None, read, args=[hub], daemon=True).start()
        return [hub]

    return connect_star(0, range(ranks), "127.0.0.1", start, 60)


def start_decoding(engine: Engine, count: int, context: int) -> list[Request]:
    """Their lengths differ by a token each, so that their pages end in different steps."""
    prompts = [array("i", [n]) * (context + n) for n in range(count)]
    requests = [Request(prompt, len(prompt), NEW_TOKENS, route=Route.IMPORT) for prompt in prompts]
    for request in requests:
        engine.scheduler.add(request)
    list(engine.step())
    for request in requests:
        engine.scheduler.resume(request, request.prompt_length, token=1)
    return requests


def report(name: str, step: Callable[[], object], device: torch.device, profiled: bool) -> None:
    times, profile = [], cProfile.Profile()
    for number in range(SETTLING_STEPS + TIMED_STEPS * (1 + profiled)):
        began = time.perf_counter()
        profile.runcall(step) if number >= SETTLING_STEPS + TIMED_STEPS else step()
        times.append(1e3 * (time.perf_counter() - began))
        torch.get_device_module(device).synchronize()
    timed = times[SETTLING_STEPS:][:TIMED_STEPS]
    print(f"{name}_ms: {median(timed):.3f} (mean {mean(timed):.3f})")
    if profiled:
        profile.print_stats("tottime")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--context", type=int, default=115_000)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--profile", action="store_true", help="also list the functions")
    args = parser.parse_args()
    messages = list[bytes]()
    links = [*start_readers(args.ranks), SimpleNamespace(send_bytes=messages.append)]
    tokens = args.requests * (args.context + args.requests + NEW_TOKENS)
    config = EngineConfig(args.model, max_seqs=args.requests, cache_tokens=tokens, chunk_size=256)
    engine, _ = start_engine(config, hub.locate(args.model))
    runner, device = engine.runner, engine.runner.cache.device
    for tensor in runner.cache.tensors:
        tensor.zero_()
    group: Any = SimpleNamespace(lockstep=None, links=links, layout=Layout(args.ranks))
    engine.driver = Driver(group)

    requests = start_decoding(engine, args.requests, args.context)
    report("driver_rank", lambda: list(engine.step()), device, args.profile)
    assert min(request.output_length for request in requests) >= len(messages) - 1
    runner.model.ranks, steps, decoder = Follower(), iter(messages), PlanDecoder()
    report("worker_rank", lambda: runner.launch(*decoder.decode(next(steps))), device, args.profile)


if __name__ == "__main__":
    main()
