"""Times one colocated engine, with no gateway, on the workloads that vLLM was timed on.

python benchmarks/engine.py MODEL [--json FILE] [--only WORKLOAD ...] [--profile]
"""

import argparse
import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch

sys.path[0] = str(Path(__file__).parents[1])  # as a script, it would not find its own package

from disagg import hub
from disagg.config import EngineConfig, parse_kernels
from disagg.engine.engine import Engine
from disagg.engine.request import Failed, Request
from disagg.engine.startup import start_engine

WORKLOADS = "ttft_8192_ms", "ttft_32768_ms", "step_b1_ms", "step_b64_ms", "output_tokens_per_s"
NAMES = "ttft_TOKENS_ms, step_bBATCH_ms, step_bBATCH_CONTEXT_ms or output_tokens_per_s"
CONTEXT, SETTLING_STEPS, TIMED_STEPS = 4096, 8, 256


class Load:
    """Greedy requests for random prompts."""

    def __init__(self, engine: Engine, profile: bool) -> None:
        self._engine, self._profile, self._rng = engine, profile, np.random.default_rng(0)

    def first_token_ms(self, length: int) -> float:
        (request,) = self._add(1, length, 1)
        return 1e3 * self._time(lambda: request.output_length == 1)

    def step_ms(self, batch: int, context: int) -> float:
        """Of steps in which every request decodes and none prefills."""
        prefill_steps = -(-batch * context // self._engine.chunk_size)
        requests = self._add(batch, context, prefill_steps + 2 * SETTLING_STEPS + TIMED_STEPS)
        self._run(lambda: requests[-1].output_length >= SETTLING_STEPS)
        before = sum(request.output_length for request in requests)
        end = SETTLING_STEPS + TIMED_STEPS
        seconds = self._time(lambda: requests[-1].output_length >= end, TIMED_STEPS)
        assert sum(request.output_length for request in requests) - before == batch * TIMED_STEPS
        for request in requests:
            self._engine.scheduler.remove(request)
        list(self._engine.step())
        return 1e3 * seconds / TIMED_STEPS

    def tokens_per_s(self, count: int, length: int, new: int) -> float:
        requests, scheduler = self._add(count, length, new), self._engine.scheduler
        seconds = self._time(lambda: not scheduler.waiting and not scheduler.admitted)
        return sum(request.output_length for request in requests) / seconds

    def _add(self, count: int, length: int, new: int) -> list[Request]:
        prompts = self._rng.integers(self._engine.runner.model.vocab_size, size=(count, length))
        requests = [Request(prompt, length, new) for prompt in prompts.tolist()]
        for request in requests:
            self._engine.scheduler.add(request)
        return requests

    def _run(self, done: Callable[[], bool]) -> float:
        began = time.perf_counter()
        while not done():
            for events in self._engine.step():
                assert not any(isinstance(event, Failed) for _, event in events)
        return time.perf_counter() - began

    def _time(self, done: Callable[[], bool], steps: int = 1) -> float:
        if not self._profile:
            return self._run(done)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            seconds = self._run(done)
        kernels = [k for k in profile.key_averages() if k.device_time_total]
        print(f"{sum(k.device_time_total for k in kernels) / steps:10.1f} us of kernels:")
        for k in sorted(kernels, key=lambda k: -k.device_time_total):
            print(f"{k.device_time_total / steps:10.1f} {k.count / steps:6.1f} x {k.key[:110]}")
        return seconds


def workload(name: str) -> Callable[[Load], float]:
    if first := re.fullmatch(r"ttft_(\d+)_ms", name):
        return lambda load: load.first_token_ms(int(first[1]))
    if step := re.fullmatch(r"step_b(\d+)(?:_(\d+))?_ms", name):
        return lambda load: load.step_ms(int(step[1]), int(step[2] or CONTEXT))
    if name == "output_tokens_per_s":
        return lambda load: load.tokens_per_s(256, 2048, 1024)
    raise SystemExit(f"unknown workload {name!r}; they are named {NAMES}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--json", type=Path, help="write {workload: figure} here")
    parser.add_argument("--only", nargs="+", default=WORKLOADS, metavar="WORKLOAD", help=NAMES)
    parser.add_argument("--repeats", type=int, default=3, help="throughput is run once")
    parser.add_argument("--profile", action="store_true", help="also list each one's kernels")
    parser.add_argument("--prefix-cache", action="store_true", help="vLLM's was off")
    parser.add_argument("--quantization")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--kernel", action="append", metavar="OP=BACKEND")
    args = parser.parse_args()
    workloads = {name: workload(name) for name in args.only}

    config = EngineConfig(
        args.model, kernels=args.kernels, kernel=parse_kernels(args.kernel), chunk_size=8192,
        max_seqs=128, quantization=args.quantization, kv_cache_dtype=args.kv_cache_dtype,
        no_prefix_cache=not args.prefix_cache,
    )  # fmt: skip
    engine, _ = start_engine(config, hub.locate(args.model))
    cache, load, figures = engine.runner.cache, Load(engine, profile=False), {}
    device = torch.cuda.get_device_name() if cache.device.type == "cuda" else "CPU"
    tokens, token_bytes = cache.pages * config.page_size, cache.layout.page_bytes / config.page_size
    print(f"{device}; cache for {tokens} tokens of {token_bytes:g} bytes")
    for name, measure in workloads.items():
        runs = [measure(load) for _ in range(args.repeats if name.endswith("_ms") else 1)]
        figures[name] = median(runs)
        print(f"{name}: {median(runs):.2f} ({', '.join(f'{x:.2f}' for x in runs)})", flush=True)
        if args.profile and name.endswith("_ms"):
            measure(Load(engine, profile=True))
    if args.json:
        args.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
