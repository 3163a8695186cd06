"""Times our engine or vLLM's on the same workloads, for a checkpoint of make_checkpoint.py.

python benchmarks/workloads.py ours|vllm FOLDER [--only NAME ...] [--profile] [--fp8-cache]

Both run colocated, with no prefix cache, 8,192 tokens a step and up to 128 requests. Prompts are
random tokens. Each workload prints one line of JSON.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

sys.path[0] = str(Path(__file__).parents[1])  # as a script, it would not find its own package

from benchmarks.workload_engines import Engine, Ours, Profile, Vllm

TOKEN_IDS, SETTLING_STEPS, TIMED_STEPS = 19000, 16, 64
_rng = np.random.default_rng(0)


def first_token(length: int, engine: Engine, profile: bool) -> float:
    """Milliseconds: the median of five runs after two, or for a long prompt the better of two."""
    is_long = length > 50_000
    runs = [1e3 * _run_all(engine, [length], [1]) for _ in range(2 if is_long else 7)]
    if profile:
        engine.start_profile()
        _run_all(engine, [length], [1])
        _show(engine.stop_profile())
    return min(runs) if is_long else median(runs[2:])


def kernel_time(length: int, engine: Engine, profile: bool) -> float:
    """Milliseconds for which the GPU is busy before a prompt's first token."""
    _run_all(engine, [length], [1])
    engine.start_profile()
    _run_all(engine, [length], [1])
    return sum(row[0] for row in engine.stop_profile()) / 1e3


def one_reply(engine: Engine, profile: bool) -> float:
    """Output tokens a second of one request, with 256 tokens in and 1,024 out."""
    return 1024 / _run_all(engine, [256], [1024])


def step(batch: int, context: int, top_p: float | None, engine: Engine, profile: bool) -> float:
    """Milliseconds a decode step: the median of three windows."""
    engine.add(_prompts([context] * batch), [1000] * batch, top_p)
    while min(made := engine.step()) < SETTLING_STEPS:
        pass
    runs = []
    for window in range(3 + profile):
        if window == 3:
            engine.start_profile()
        before, began = made, time.perf_counter()
        while min(made := engine.step()) < min(before) + TIMED_STEPS:
            pass
        steps = (sum(made) - sum(before)) / batch
        runs.append(1e3 * (time.perf_counter() - began) / steps)
    if profile:
        _show(engine.stop_profile(), steps)
    engine.clear()
    return median(runs[:3])


def throughput(engine: Engine, profile: bool) -> float:
    """Output tokens a second: 256 requests of 2,048 tokens in and 1,024 out."""
    _run_all(engine, [2048] * 128, [8] * 128)
    return 256 * 1024 / _run_all(engine, [2048] * 256, [1024] * 256)


def chat(engine: Engine, profile: bool) -> float:
    """Output tokens a second: uneven short requests with top-p, so most steps mix both phases."""
    lengths, new = np.random.default_rng(1).integers((64, 16), (1024, 256), (512, 2)).T.tolist()
    _run_all(engine, lengths[:160], new[:160], 0.95)
    return sum(new) / _run_all(engine, lengths, new, 0.95)


WORKLOADS: dict[str, Callable[[Engine, bool], float]] = {
    **{f"ttft_{length}_ms": partial(first_token, length) for length in (256, 8192, 115_000)},
    "step_b1_ms": partial(step, 1, 4096, None),
    "step_b4_ms": partial(step, 4, 4096, None),
    "step_b64_ms": partial(step, 64, 4096, None),
    "step_b64_top_p_ms": partial(step, 64, 4096, 0.95),
    "step_b4_115000_ms": partial(step, 4, 115_000, None),
    "reply_tokens_per_s": one_reply,
    "chat_tokens_per_s": chat,
    "output_tokens_per_s": throughput,
    "kernels_256_ms": partial(kernel_time, 256),  # last, as launches are slower after a profile
}


def _prompts(lengths: Iterable[int]) -> list[list[int]]:
    return [_rng.integers(0, TOKEN_IDS, length).tolist() for length in lengths]


def _run_all(
    engine: Engine, lengths: list[int], new: list[int], top_p: float | None = None
) -> float:
    prompts = _prompts(lengths)
    began = time.perf_counter()
    engine.add(prompts, new, top_p)
    while engine.step() != new:
        pass
    return time.perf_counter() - began


def _show(profile: Profile, steps: float = 1) -> None:
    total = sum(row[0] for row in profile), sum(row[1] for row in profile), "all kernels"
    for microseconds, launches, name in [total, *profile[:32]]:
        print(f"{microseconds / steps:10.1f} us {launches / steps:7.1f} x {name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("ours", "vllm"))
    parser.add_argument("folder")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS, metavar="NAME")
    parser.add_argument("--profile", action="store_true", help="also list the costliest kernels")
    parser.add_argument("--fp8-cache", action="store_true")
    parser.add_argument("--settings", type=json.loads, default={}, help="more, for the engine")
    args = parser.parse_args()

    def report(name: str, figure: float) -> None:
        print(json.dumps([args.engine, Path(args.folder).name, name, round(figure, 2)]), flush=True)

    began, cache_dtype = time.perf_counter(), "fp8" if args.fp8_cache else "auto"
    engine = (Ours if args.engine == "ours" else Vllm)(args.folder, cache_dtype, args.settings)
    report("ready_s", time.perf_counter() - began)
    for name in args.only:
        report(name, WORKLOADS[name](engine, args.profile))
    if isinstance(engine, Ours):
        report("compiled_after_ready", engine.compiled_since_ready())


if __name__ == "__main__":
    main()
