"""Starts `disagg serve`, and times it from another process as its clients would see it.

python benchmarks/fleet.py MODEL WORKLOAD ... [-- FLAGS OF disagg serve]
"""

import argparse
import asyncio
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import uvloop

sys.path[0] = str(Path(__file__).parents[1])  # as a script, it would not find its own package

from benchmarks.service import Service, serving
from disagg.client import AsyncClient
from disagg.v1.inference_pb2 import GenerateResponse

Figures = dict[str, float]


class Reply(NamedTuple):
    tokens: list[int]
    arrivals: np.ndarray  # of each token, in seconds from the sending
    cached_tokens: int


class Load:
    """Greedy requests for random prompts. Every size is divided by `shrink`."""

    def __init__(self, service: Service, client: AsyncClient, vocab: int, shrink: int) -> None:
        self._service, self._client, self._vocab_size, self._shrink = service, client, vocab, shrink
        self._rng = np.random.default_rng(0)

    async def kv_transfer(self) -> Figures:
        """The delay is the gap before the second token, less a later gap."""
        replies = [await self._ask(self._prompt(8192), 34) for _ in range(8)][1:]
        steps = [(r.arrivals[-1] - r.arrivals[1]) / (len(r.arrivals) - 2) for r in replies]
        gaps = [r.arrivals[1] - r.arrivals[0] for r in replies]
        return {
            "first_token_ms": 1e3 * median(r.arrivals[0] for r in replies),
            "step_ms": 1e3 * median(steps),
            "delay_ms": 1e3 * median(gap - step for gap, step in zip(gaps, steps, strict=True)),
        }

    async def interference(self) -> Figures:
        """32 replies run while 16 prompts of 32k arrive, two at a time. A gap is the time between
        two messages of a stream."""
        arrivals: list[list[float]] = [[] for _ in range(32)]

        async def stream(times: list[float]) -> None:
            while True:
                prompt, new = self._prompt(1024), self._size(8192)
                async for _ in self._stream(prompt, new):
                    times.append(time.perf_counter())

        streams = [asyncio.create_task(stream(times)) for times in arrivals]
        while min(map(len, arrivals)) < 4 and not any(task.done() for task in streams):
            await asyncio.sleep(0.05)
        began = time.perf_counter()
        seconds = await self._many(16, 2, 32768, 1)
        for task in streams:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
        gaps = np.concatenate([np.diff(t)[np.array(t[1:]) > began] for t in arrivals])
        p50, p99 = 1e3 * np.percentile(gaps, [50, 99])
        return {"gap_p50_ms": p50, "gap_p99_ms": p99, "each_long_prompt_ms": 1e3 * seconds / 16}

    async def agent(self) -> Figures:
        """115k tokens in and 1k out, then two turns that add 2k each."""
        tokens, figures = self._prompt(115_000), {}
        for turn in (1, 2, 3):
            reply = await self._ask(tokens, self._size(1000))
            figures[f"turn_{turn}_first_token_ms"] = 1e3 * reply.arrivals[0]
            figures[f"turn_{turn}_computed_tokens"] = len(tokens) - reply.cached_tokens
            tokens += reply.tokens + self._prompt(2000)
        return figures

    async def throughput(self) -> Figures:
        """benchmarks/engine.py's: 256 requests of 2,048 in and 1,024 out, 128 at once."""
        new = self._size(1024)
        return {"output_tokens_per_s": 256 * new / await self._many(256, 128, 2048, new)}

    async def growth(self) -> Figures:
        """One prompt, and a burst of requests; then each of them ten times as large."""
        figures = {}
        for scale in (1, 10):
            figures[f"x{scale}_prompt_s"] = await self._many(1, 1, 8192 * scale, 1)
            figures[f"x{scale}_burst_s"] = await self._many(100 * scale, 100 * scale, 512, 16)
            figures[f"x{scale}_host_mib"] = sum((await self._service.memory_mib()).values())
            if shutil.which("nvidia-smi"):
                query = "nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"
                figures[f"x{scale}_gpu_mib"] = sum(map(int, subprocess.check_output(query).split()))
        return figures

    def _size(self, tokens: int) -> int:
        return max(tokens // self._shrink, 1)

    def _prompt(self, length: int) -> list[int]:
        return self._rng.integers(self._vocab_size, size=self._size(length)).tolist()

    def _stream(self, prompt: list[int], new: int) -> AsyncIterator[GenerateResponse]:
        return self._client.stream(prompt, max_tokens=new, temperature=0, ignore_eos=True)

    async def _ask(self, prompt: list[int], new: int) -> Reply:
        tokens, arrivals, sent = list[int](), list[float](), time.perf_counter()
        async for response in self._stream(prompt, new):
            tokens += response.token_ids
            arrivals += [time.perf_counter() - sent] * len(response.token_ids)
        return Reply(tokens, np.array(arrivals), response.finish.usage.cached_tokens)

    async def _many(self, count: int, at_once: int, length: int, new: int) -> float:
        prompts = iter([self._prompt(length) for _ in range(count)])

        async def one_after_another() -> None:
            for prompt in prompts:
                await self._ask(prompt, new)

        began = time.perf_counter()
        await asyncio.gather(*(one_after_another() for _ in range(at_once)))
        return time.perf_counter() - began


WORKLOADS: dict[str, Callable[[Load], Awaitable[Figures]]] = {
    method.__name__: method
    for method in (Load.kv_transfer, Load.interference, Load.agent, Load.throughput, Load.growth)
}


async def measure(args: argparse.Namespace, flags: list[str], log: Path) -> None:
    began = time.perf_counter()
    async with serving(args.model, flags, log) as service:
        print(f"ready_s: {time.perf_counter() - began:.1f}", flush=True)
        async with AsyncClient(service.grpc_address) as client:
            load = Load(service, client, (await client.model_info()).vocab_size, args.shrink)
            for name in args.workloads:
                figures = {k: round(v, 3) for k, v in (await WORKLOADS[name](load)).items()}
                print(f"{name}: {json.dumps(figures)}", flush=True)
        for transport in ("grpc", "shm", "cuda_ipc"):
            if moved := await service.metric("disagg_kv_transfer_bytes_total", transport):
                print(f"moved over {transport}: {moved / 1e6:.0f} MB")
        print(
            f"failed KV transfers: {await service.metric('disagg_kv_transfer_failures_total'):.0f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--shrink", type=int, default=1, help="divides lengths, for a small model")
    parser.add_argument("--log", type=Path, help="keep the service's output here")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:end])
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(measure(args, sys.argv[end + 1 :], args.log or Path(folder, "serve.log")))


if __name__ == "__main__":
    main()
