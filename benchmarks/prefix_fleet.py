"""Counts what small fleets compute under agent traces and bursts. It runs in one process.

python benchmarks/prefix_fleet.py MODEL TRACE WORKLOAD ...

tiers     replays TRACE with the host tier and without it. Conversations start together, and would
          grow to --overload times the cache.
steady    the same, but --clients of them stay open throughout, and that is their mean size
gateways  replays it on four decode workers, through one gateway and then through two
burst     sends ten times what the cache holds at once
equal     sends sixteen equal prompts at once

Fleets run on the CPU. With --colocated, the first two use one engine, on a GPU if there is one.
"""

import argparse
import asyncio
import contextlib
import math
import random
import sys
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import cache
from itertools import islice, pairwise
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import numpy as np

sys.path[0] = str(Path(__file__).parents[1])  # as a script, it would not find its own package

from benchmarks.engine_backend import EngineBackend, with_less_cache
from disagg.bench.backends import Backend, GrpcBackend, Model, Reply
from disagg.bench.load import Timing
from disagg.bench.replay import Replay, TraceLoad
from disagg.bench.summary import Targets, summarise
from disagg.bench.trace import Conversation, Turn, read_trace
from disagg.client import AsyncClient
from disagg.cluster.process import tune_process
from disagg.common.settings import EngineConfig
from disagg.engine.engine import Engine
from disagg.engine.startup.builder import start_engine
from tests.support.engines import before_forward, count
from tests.support.fleet import local_fleet

Trace = list[Conversation]


class Cache(NamedTuple):
    tokens: int
    snapshots: int
    host_tier: bool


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


class Instant:
    """Answers at once, for counts that depend only on the prompts."""

    async def model(self) -> Model:
        return Model("instant", 256, None)

    async def complete(
        self, prompt: list[int], max_tokens: int, temperature: float, seed: int
    ) -> Reply:
        return Reply(arrivals=[time.perf_counter()], cached_tokens=0)


def turns_of(args: argparse.Namespace) -> list[list[Turn]]:
    return [list(islice(c.turns(), args.turns)) for c in read_trace(args.trace)]


def scaled(args: argparse.Namespace, tokens: float) -> int:
    return math.ceil(tokens * args.block_tokens / read_trace(args.trace, 1)[0].block_size)


def peak_tokens(args: argparse.Namespace) -> int:
    """The sum of each conversation's longest prompt."""
    return scaled(args, sum(max(turn.input_tokens for turn in turns) for turns in turns_of(args)))


def equal_shares(args: argparse.Namespace) -> tuple[Trace, Trace]:
    """The trace's requests in order, cut into an equal share for each client. Returns the request
    before each share that starts mid-way, and the shares."""
    conversations, size = turns_of(args), read_trace(args.trace, 1)[0].block_size
    pairs = [pair for turns in conversations for pair in pairwise([None, *turns])] * args.copies
    clients = args.clients or len(conversations) * args.copies
    cuts = [n * len(pairs) // clients for n in range(clients + 1)]
    warm_up, shares = [], []
    for n, (start, end) in enumerate(pairwise(cuts)):
        # Its own block ids, or one share of a conversation would warm the cache for another.
        earlier, *turns = (
            turn and turn._replace(blocks=turn.blocks + np.uint64(n))
            for turn in (pairs[start][0], *(turn for _, turn in pairs[start:end]))
        )
        if earlier:
            warm_up.append(Conversation(None, size, [earlier._replace(output_tokens=1)]))
        shares.append(Conversation(None, size, [turn for turn in turns if turn]))
    return warm_up, shares


async def replay(
    args: argparse.Namespace, backend: Backend, trace: Trace, turns: int | None = None
) -> dict[str, Any]:
    """Every conversation is open at once, with no pauses."""
    how = Replay(
        turns=turns, block_tokens=args.block_tokens, speedup=math.inf, page_size=args.page_size
    )
    load = TraceLoad(backend, await backend.model(), trace, how)
    timings, seconds = await load.run(lambda count: None)
    figures = summarise(timings, seconds, Targets(math.inf, math.inf)) | load.figures()
    assert not figures["errors"], figures["errors"]
    assert not figures["too_long"], f"{figures['too_long']} requests do not fit the model"
    return figures | {"seconds": seconds, "live_tokens": live_tokens(timings)}


def live_tokens(timings: Sequence[Timing]) -> float:
    """The prompts of all open requests together, as a mean over the requests' last tokens."""
    ends = [timing.arrivals[-1] for timing in timings]
    spans = list(zip(timings, ends, strict=True))
    return mean(sum(t.prompt_tokens for t, end in spans if t.sent <= now <= end) for now in ends)


def show(name: str, figures: dict[str, Any], unlimited_computed: int) -> None:
    computed = figures["computed_tokens"]
    print(
        f"{name}: {figures['completed']} requests, {figures['requests_per_s']:.2f} a second; hit "
        f"rate {figures['cached_tokens'] / figures['prompt_tokens']:.1%}; computed {computed} "
        f"tokens, {computed / unlimited_computed:.3f} times an unlimited cache's",
        flush=True,
    )


@cache
def whole_engine(model: Path, **settings: Any) -> Engine:
    config = EngineConfig(str(model), **settings)
    began, (engine, _) = time.perf_counter(), start_engine(config, model)
    print(f"started on {engine.runner.model.device} in {time.perf_counter() - began:.1f} s")
    tune_process()
    return engine


@contextlib.asynccontextmanager
async def serving(
    args: argparse.Namespace, sizes: Cache, largest: Cache, clients: int
) -> AsyncIterator[tuple[Backend, Mapping[str, Engine]]]:
    """A backend with an empty cache, and its engines by name."""
    conversations, first = turns_of(args), largest if args.colocated else sizes
    settings = dict(
        cache_tokens=first.tokens, state_checkpoints=first.snapshots, page_size=args.page_size,
        max_seqs=min(2 * clients, 128),  # with sub-agents
        prefix_cache_host_gib=args.host_gib * (args.colocated or sizes.host_tier),
    )  # fmt: skip
    if args.colocated:
        longest = max(t.input_tokens + t.output_tokens for turns in conversations for t in turns)
        whole = whole_engine(args.model, max_model_len=scaled(args, longest) + 2, **settings)
        engine = with_less_cache(whole, *sizes)
        yield EngineBackend(engine), {"the engine": engine}
        engine.settle()
        return
    async with local_fleet(args.model, **settings) as fleet:
        yield GrpcBackend(fleet.client), {f"{w} worker": fleet.engine(w) for w in fleet.workers}


def steps_of(engines: Mapping[str, Engine]) -> dict[str, tuple[float, float]]:
    """The number and the seconds of each kind of step so far."""
    return {
        f"{phase} steps of {name}": (
            count(engine, "step_seconds_count", phase=phase),
            count(engine, "step_seconds_sum", phase=phase),
        )
        for name, engine in engines.items()
        for phase in ("prefill", "decode")
    }


async def least_computed(
    args: argparse.Namespace, warm_up: Trace, trace: Trace, turns: int | None
) -> int:
    """The trace's prompt tokens that an unlimited cache computes, once it has seen `warm_up`."""

    async def computed(conversations: Trace) -> int:
        figures = await replay(args, Instant(), conversations, turns) if conversations else {}
        return figures.get("unlimited_cache_computed_tokens", 0)

    return await computed([*warm_up, *trace]) - await computed(warm_up)


async def compare(
    args: argparse.Namespace, tokens: int, warm_up: Trace, trace: Trace, turns: int | None
) -> None:
    snapshots, rates = len(trace) // 2, []  # a conversation needs two
    print(f"a cache of {tokens} tokens")
    caches = {
        "with the host tier": Cache(tokens, snapshots, True),
        "without tiers": Cache(tokens, snapshots, False),
    }
    if args.unlimited:  # nothing is evicted which a conversation would use again
        caches["unlimited"] = Cache(16 * tokens, 16 * snapshots, False)
    ideal = await least_computed(args, warm_up, trace, turns)
    for name, sizes in caches.items():
        async with serving(args, sizes, max(caches.values()), len(trace)) as (backend, engines):
            if warm_up:
                await replay(args, backend, warm_up)
            before, cpu = steps_of(engines), time.process_time()
            figures = await replay(args, backend, trace, turns)
            cpu = time.process_time() - cpu
        show(name, figures, ideal)
        rates.append(figures["requests_per_s"])
        live = figures["live_tokens"] / sizes.tokens
        print(
            f"  {figures['seconds']:.1f} s, and {cpu:.1f} s of CPU time; live prompts are "
            f"{live:.2f} times the cache"
        )
        for kind, (steps, seconds) in steps_of(engines).items():
            if steps := steps - before[kind][0]:
                print(f"  {steps:.0f} {kind}: {seconds - before[kind][1]:.1f} s", flush=True)
    print(f"the host tier gives {rates[0] / rates[1]:.2f} times the requests a second")


async def tiers(args: argparse.Namespace) -> None:
    await compare(
        args, int(peak_tokens(args) / args.overload), [], read_trace(args.trace), args.turns
    )


async def steady(args: argparse.Namespace) -> None:
    warm_up, shares = equal_shares(args)
    live = sum(mean(turn.input_tokens for turn in share.turns()) for share in shares)
    await compare(args, scaled(args, live / args.overload), warm_up, shares, None)


async def gateways(args: argparse.Namespace) -> None:
    for gateways in (1, 2):
        sizes = dict(cache_tokens=peak_tokens(args) // 4, page_size=args.page_size)
        async with local_fleet(args.model, False, **sizes) as fleet:
            for number in range(3):
                await fleet.start(f"decode-{number}")
            others = [(await fleet.add_gateway())[1] for _ in range(gateways - 1)]
            backend = AnyGateway([fleet.client, *others])
            figures = await replay(args, backend, read_trace(args.trace), args.turns)
            show(f"{gateways} of them", figures, figures["unlimited_cache_computed_tokens"])


def prompt(length: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(256), k=length)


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
    workloads = {each.__name__: each for each in (tiers, steady, gateways, burst, equal)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="the folder of a model: a tiny one, on a CPU")
    parser.add_argument("trace", type=Path, help="a folder of conversations")
    parser.add_argument("workloads", nargs="+", choices=workloads)
    parser.add_argument("--block-tokens", type=int, default=1, help="for each block of the trace")
    parser.add_argument("--turns", type=int, help="the most requests of a conversation")
    parser.add_argument("--overload", type=float, default=4, help="conversations over the cache")
    parser.add_argument("--copies", type=int, default=1, help="of the trace, for `steady`")
    parser.add_argument("--clients", type=int, help="of `steady`; by default one a conversation")
    parser.add_argument("--unlimited", action="store_true", help="also time an unlimited cache")
    parser.add_argument("--colocated", action="store_true", help="one engine, with no gateway")
    parser.add_argument("--page-size", type=int, default=16)
    parser.add_argument("--host-gib", type=float, default=1, help="of the host tier")
    args = parser.parse_args()
    for name in args.workloads:
        print(f"# {name}")
        asyncio.run(workloads[name](args))


if __name__ == "__main__":
    main()
