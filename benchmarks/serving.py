"""Times a whole service through its gRPC API: a prefill actor, a decode actor and the gateway.

python benchmarks/serving.py MODEL [--prompt 8192] [--concurrency 32] [--accuracy] [--peer]
"""

import argparse
import asyncio
import json
import random
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import psutil

# Not the script's folder: transformers would take kernels.py for Hugging Face's package.
sys.path[0] = str(Path(__file__).parents[1])

from disagg.client import AsyncClient
from disagg.common import hub
from disagg.common.settings import ServeConfig, parse_kernels
from disagg.gateway.server import Gateway
from disagg.launcher.service import run_service
from disagg.verify.compare import against_transformers
from disagg.verify.runs import Run

REPEATS = 5
Figures = dict[str, Any]


class Timed(NamedTuple):
    arrivals: list[float]  # of each token
    stage_seconds: dict[str, float]


class Load:
    def __init__(self, client: AsyncClient, vocab_size: int) -> None:
        self._client, self._vocab_size, self._rng = client, vocab_size, random.Random(0)

    def prompt(self, length: int) -> list[int]:
        return self._rng.choices(range(self._vocab_size), k=length)

    async def timed(self, requests: int, length: int, new: int) -> tuple[float, list[Timed]]:
        """When the requests were sent, and what became of each."""
        prompts = [self.prompt(length) for _ in range(requests)]
        return time.perf_counter(), await asyncio.gather(*(self._time(p, new) for p in prompts))

    async def scored(self, length: int) -> Run:
        prompt = self.prompt(length)
        done = await self._client.generate(
            prompt, max_tokens=32, temperature=0, ignore_eos=True, logprobs=8
        )
        assert done.usage.transferred_tokens == length
        ids = np.array([step.top_ids for step in done.logprobs])
        logprobs = np.array([step.top_logprobs for step in done.logprobs])
        return Run(prompt, done.token_ids, ids, logprobs, length)

    async def _time(self, prompt: list[int], new: int) -> Timed:
        arrivals: list[float] = []
        async for r in self._client.stream(prompt, max_tokens=new, temperature=0, ignore_eos=True):
            arrivals += [time.perf_counter()] * len(r.token_ids)
        assert r.finish.usage.transferred_tokens == len(prompt)
        return Timed(arrivals, dict(r.finish.stage_seconds))


async def first_token(load: Load, length: int) -> Figures:
    await load.timed(1, length, 2)
    runs = [await load.timed(1, length, 2) for _ in range(REPEATS)]
    return {
        "first_token_ms": 1e3 * median(timed.arrivals[0] - sent for sent, (timed,) in runs),
        "transfer_ms": 1e3 * median(timed.stage_seconds["transfer"] for _, (timed,) in runs),
    }


async def decoding(load: Load, requests: int, length: int, new: int) -> Figures:
    """A step is timed only if all decode together for long; the rate counts the whole run."""
    await load.timed(requests, length, 8)
    steps, rates = [], []
    for _ in range(3):
        sent, results = await load.timed(requests, length, new)
        start, end = max(r.arrivals[1] for r in results), min(r.arrivals[-1] for r in results)
        inside = sum(start < at <= end for r in results for at in r.arrivals)
        if 4 * inside >= requests * new:  # or the first ended about as the last KV transfer did
            steps.append((end - start) * requests / inside)
        rates.append(requests * new / (max(r.arrivals[-1] for r in results) - sent))
    return {"step_ms": 1e3 * median(steps) if steps else None, "tokens_per_s": median(rates)}


async def measure(gateway: Gateway, args: argparse.Namespace) -> tuple[Figures, list[list[Run]]]:
    worker = gateway.core.fleet.members[-1].endpoint
    figures: Figures = {
        "device": worker.device,
        "dtype": worker.dtype,
        "ready_s": time.time() - psutil.Process().create_time(),
    }
    async with AsyncClient(gateway.grpc_address) as client:
        load, scored = Load(client, worker.vocab_size), []
        for length in args.prompt:
            figures[f"prompt_{length}"] = await first_token(load, length)
        for requests in (1, args.concurrency):
            figures[f"batch_{requests}"] = await decoding(load, requests, args.context, args.new)
        if args.accuracy:
            lengths = [61 + 77 * n for n in range(args.concurrency)]
            scored = [[await load.scored(args.prompt[0])]]
            scored.append(await asyncio.gather(*map(load.scored, lengths)))
    return figures, scored


def transformers_rate(folder: Path, dtype: str, length: int, new: int) -> float:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    ids, seconds = torch.randint(model.config.vocab_size, (1, length)), []
    for _ in range(4):
        began = time.perf_counter()
        model.generate(ids, max_new_tokens=new, min_new_tokens=new, do_sample=False)
        seconds.append(time.perf_counter() - began)
    return new / median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompt", type=int, nargs="+", default=[8192], help="for first tokens")
    parser.add_argument("--context", type=int, default=1024, help="the prompt of timed steps")
    parser.add_argument("--new", type=int, default=192, help="tokens of each timed reply")
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--accuracy", action="store_true", help="score against transformers")
    parser.add_argument("--peer", action="store_true", help="time transformers' generate on a CPU")
    parser.add_argument("--quantization")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--kernel", action="append", metavar="OP=BACKEND")
    args = parser.parse_args()

    kernel = parse_kernels(args.kernel)
    config = ServeConfig(
        args.model,
        kernels=args.kernels,
        kernel=kernel,
        quantization=args.quantization,
        kv_cache_dtype=args.kv_cache_dtype,
        grpc_port=0,
        http_port=0,
    )
    figures, scored = run_service(config, lambda gateway: measure(gateway, args))
    print(json.dumps(figures, indent=1), flush=True)
    folder = hub.locate(args.model)
    if scored:
        rounded = args.kv_cache_dtype != "auto" or bool(args.quantization)
        checks = against_transformers(folder, scored, figures["device"], figures["dtype"], rounded)
        for name, check in zip(("the long prompt", "the concurrent ones"), checks, strict=True):
            print(f"{name}: {check}")
    for dtype in ("float32", "bfloat16") if args.peer else ():
        rate = transformers_rate(folder, dtype, args.context, args.new)
        print(f"transformers' generate in {dtype}: {rate:.1f} tokens/s")


if __name__ == "__main__":
    main()
