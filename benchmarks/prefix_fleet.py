"""Counts what small fleets compute under agent traces and bursts. It runs on a CPU, in one process.

python benchmarks/prefix_fleet.py MODEL TRACE WORKLOAD ...

tiers     replays TRACE with a cache a quarter of its conversations, with and without the host tier
gateways  replays it on four decode workers, through one gateway and then through two
burst     sends ten times what the cache holds at once
equal     sends sixteen equal prompts at once
"""

import argparse
import asyncio
import math
import random
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

sys.path[0] = str(Path(__file__).parents[1])  # as a script, it would not find its own package

from disagg.bench.backends import GrpcBackend, Reply
from disagg.bench.replay import Replay, TraceLoad
from disagg.bench.summary import Targets, summarise
from disagg.bench.trace import read_trace
from disagg.client import AsyncClient
from tests.oracle.tiny_models import prompt
from tests.support.engines import before_forward
from tests.support.fleet import local_fleet


class AnyGateway(GrpcBackend):
    """Sends each request to one of several gateways at random, as a load balancer might."""

    def __init__(self, clients: Sequence[AsyncClient]) -> None:
        super().__init__(clients[0])
        self._backends, self._rng = list(map(GrpcBackend, clients)), random.Random(0)

    async def complete(
        self, prompt: list[int], max_tokens: int, temperature: float, seed: int
    ) -> Reply:
        return await self._rng.choice(self._backends).complete(
            prompt, max_tokens, temperature, seed
        )


def live_tokens(args: argparse.Namespace) -> int:
    """The sum of each conversation's longest prompt."""
    return sum(
        max(turn.input_tokens for turn in islice(c.turns(), args.turns))
        * args.block_tokens
        // c.block_size
        for c in read_trace(args.trace)
    )


async def replay(args: argparse.Namespace, clients: Sequence[AsyncClient]) -> dict[str, Any]:
    """Every conversation is open at once, with no pauses."""
    backend = AnyGateway(clients)
    how = Replay(turns=args.turns, block_tokens=args.block_tokens, speedup=math.inf)
    load = TraceLoad(backend, await backend.model(), read_trace(args.trace), how)
    figures = summarise(*await load.run(lambda count: None), Targets(math.inf, math.inf))
    assert not figures["errors"], figures["errors"]
    return figures | load.figures()


def show(name: str, figures: dict[str, Any]) -> None:
    ratio = figures["computed_tokens"] / figures["unlimited_cache_computed_tokens"]
    print(
        f"{name}: {figures['completed']} requests, {figures['requests_per_s']:.2f} a second; hit "
        f"rate {figures['cached_tokens'] / figures['prompt_tokens']:.1%}; computed "
        f"{figures['computed_tokens']} tokens, {ratio:.3f} times an unlimited cache's",
        flush=True,
    )


async def tiers(args: argparse.Namespace) -> None:
    sizes = dict(cache_tokens=live_tokens(args) // 4, state_checkpoints=12)
    print(f"a cache of {sizes['cache_tokens']} tokens")
    for name, gib in (("with the host tier", None), ("without", 0)):
        async with local_fleet(args.model, prefix_cache_host_gib=gib, **sizes) as fleet:
            show(name, await replay(args, [fleet.client]))


async def gateways(args: argparse.Namespace) -> None:
    for count in (1, 2):
        async with local_fleet(args.model, False, cache_tokens=live_tokens(args) // 4) as fleet:
            for number in range(3):
                await fleet.start(f"decode-{number}")
            others = [(await fleet.add_gateway())[1] for _ in range(count - 1)]
            show(f"{count} of them", await replay(args, [fleet.client, *others]))


async def burst(args: argparse.Namespace) -> None:
    prompts = [prompt(32, seed=n) for n in range(27)]
    for name, gib in (("with the host tier", None), ("without", 0)):
        async with local_fleet(args.model, cache_tokens=512, prefix_cache_host_gib=gib) as fleet:
            options = dict(max_tokens=160, ignore_eos=True)
            await asyncio.gather(*(fleet.client.generate(p, **options) for p in prompts))
            counts = (
                fleet.count("decode", f"{s}_total") for s in ("preemptions", "recomputed_tokens")
            )
            print("{}: {:.0f} preemptions, {:.0f} of 5184 tokens recomputed".format(name, *counts))


async def equal(args: argparse.Namespace) -> None:
    async with local_fleet(args.model, cache_tokens=32768) as fleet:
        engine, in_use = fleet.engine("decode"), list[int]()
        before_forward(engine.runner, lambda _: in_use.append(engine.scheduler.pages.in_use))
        calls = (
            fleet.client.generate(prompt(1024), max_tokens=64, ignore_eos=True) for _ in range(16)
        )
        moved = [done.usage.transferred_tokens for done in await asyncio.gather(*calls)]
        print(f"{max(in_use)} pages at most; tokens transferred: {sorted(filter(None, moved))}")


def main() -> None:
    workloads = {each.__name__: each for each in (tiers, gateways, burst, equal)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="the folder of a tiny model")
    parser.add_argument("trace", type=Path, help="a folder of conversations")
    parser.add_argument("workloads", nargs="+", choices=workloads)
    parser.add_argument("--block-tokens", type=int, default=1, help="for each block of the trace")
    parser.add_argument("--turns", type=int, help="the most requests of a conversation")
    args = parser.parse_args()
    for name in args.workloads:
        print(f"# {name}")
        asyncio.run(workloads[name](args))


if __name__ == "__main__":
    main()
