"""Times one colocated engine, with no gateway, at any prompt length, batch and context.

python benchmarks/engine.py MODEL [--json FILE] [--only WORKLOAD ...] [--profile]
"""

import argparse
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

sys.path[0] = str(Path(__file__).parents[1])  # as a script, it would not find its own package

from benchmarks.load import Load
from disagg.common import hub
from disagg.common.settings import EngineConfig, parse_kernels
from disagg.engine.startup.builder import start_engine

WORKLOADS = "ttft_8192_ms", "ttft_32768_ms", "step_b1_ms", "step_b64_ms", "output_tokens_per_s"
NAMES = "ttft_TOKENS_ms, step_bBATCH_ms, step_bBATCH_CONTEXT_ms or output_tokens_per_s"
CONTEXT, TIMED_STEPS = 4096, 256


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
    parser.add_argument("--prefix-cache", action="store_true", help="it is off otherwise")
    parser.add_argument("--quantization")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--speculative-tokens", type=int, default=0)
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--kernel", action="append", metavar="OP=BACKEND")
    args = parser.parse_args()
    workloads = {name: workload(name) for name in args.only}

    config = EngineConfig(
        args.model, kernels=args.kernels, kernel=parse_kernels(args.kernel), chunk_size=8192,
        max_seqs=128, quantization=args.quantization, kv_cache_dtype=args.kv_cache_dtype,
        no_prefix_cache=not args.prefix_cache, speculative_tokens=args.speculative_tokens,
    )  # fmt: skip
    engine, _ = start_engine(config, hub.locate(args.model))
    cache, load, figures = engine.runner.cache, Load(engine, TIMED_STEPS), {}
    device = torch.cuda.get_device_name() if cache.device.type == "cuda" else "CPU"
    tokens, token_bytes = cache.pages * config.page_size, cache.layout.page_bytes / config.page_size
    print(f"{device}; cache for {tokens} tokens of {token_bytes:g} bytes")
    for name, measure in workloads.items():
        runs = [measure(load) for _ in range(args.repeats if name.endswith("_ms") else 1)]
        figures[name] = median(runs)
        print(f"{name}: {median(runs):.2f} ({', '.join(f'{x:.2f}' for x in runs)})", flush=True)
        if args.profile and name.endswith("_ms"):
            measure(Load(engine, TIMED_STEPS, profile=True))
    if args.json:
        args.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
